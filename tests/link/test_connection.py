"""Connections, and those who listen for them. Every socket here is this test's own, on loopback."""

import contextlib
import dataclasses
import os
import socket
import struct

import pytest

from tests.link.relay import Relay
from trainwire._agent import transfer
from trainwire._background import in_background
from trainwire._link.connection import _PLAIN, _SECURE, Connection, HandshakeError
from trainwire._link.listener import MAX_STRANGERS, Listener
from trainwire._run.storage.files import read_pieces

SECRET = b"only-this-test-knows-it"
WEIGHTS = b"weights" * 500_000
LENGTH = struct.Struct("!Q")


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def pair(opened):
    def connected():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            caller = opened.enter_context(socket.create_connection(listener.getsockname()))
            return caller, opened.enter_context(listener.accept()[0])

    return connected


@pytest.fixture
def echo(opened):
    """Starts a listener that is told a size, and sends so many bytes back as they come. Returns its port."""

    def serve(connection):
        size = connection.receive(int)
        connection.admit()
        for _ in range(size // 7000):
            connection.write(connection.read(7000))

    def listen(secret, admission_s=600):
        listener = Listener(socket.create_server(("127.0.0.1", 0), backlog=512), secret, serve, admission_s=admission_s)
        return opened.enter_context(contextlib.closing(listener)).port

    return listen


def call(port, secret):
    return contextlib.closing(Connection.dial("127.0.0.1", port, secret, 30, 30))


def comes_back(connection):
    connection.admit(30)
    connection.send(len(WEIGHTS))
    in_background(connection.write, WEIGHTS)
    return connection.read(len(WEIGHTS)) == WEIGHTS


def is_hung_up_on(sock):
    with contextlib.suppress(ConnectionError):
        while sock.recv(1 << 16):
            pass
    return True


def test_with_a_secret_neither_it_nor_the_data_shows_on_the_wire(echo):
    with Relay(echo(SECRET)) as relay, call(relay.port, SECRET) as connection:
        assert comes_back(connection)
    assert len(relay.seen) > 2 * len(WEIGHTS) and b"weights" not in relay.seen and SECRET not in relay.seen


@pytest.mark.parametrize("secrets", [(SECRET, b"another"), (SECRET, b""), (b"", SECRET)])
def test_hosts_with_different_secrets_both_say_so(pair, secrets):
    ends = zip(map(Connection, pair()), secrets, (False, True), strict=True)
    for greeting in [in_background(end.greet, secret, is_listener) for end, secret, is_listener in ends]:
        with pytest.raises(HandshakeError, match="TRAINWIRE_SECRET"):
            greeting.result(30)


def test_a_caller_with_another_release_is_named_as_such(pair):
    near, far = pair()
    near.sendall(b"trainwire joined 1 tls  \n")
    with pytest.raises(HandshakeError, match="another release"):
        Connection(far).greet(SECRET, is_listener=True)


def test_a_proof_does_not_hold_for_another_handshake(pair):
    """As behind a proxy that ends TLS, and passes on what is inside."""
    (near, left), (right, far) = pair(), pair()
    ends = [in_background(Connection(near).greet, SECRET, False), in_background(Connection(far).greet, SECRET, True)]
    inner, outer = Connection(left), Connection(right)
    right.sendall(inner.read(len(_SECURE)))
    left.sendall(outer.read(len(_SECURE)))
    inner._shake_hands(is_listener=True)
    outer._shake_hands(is_listener=False)
    outer.write(inner.read(32))
    inner.write(outer.read(32))
    assert [type(end.exception(30)) for end in ends] == [HandshakeError, HandshakeError]


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n" * 4, _PLAIN + LENGTH.pack(1 << 19), _PLAIN + LENGTH.pack(0)])
def test_a_caller_that_sends_too_much_or_nonsense_is_hung_up_on_at_once(echo, data):
    with socket.create_connection(("127.0.0.1", echo(b"")), 30) as sock:
        sock.sendall(data)
        assert is_hung_up_on(sock)


def test_a_caller_that_stalls_is_hung_up_on(echo):
    with socket.create_connection(("127.0.0.1", echo(b"", admission_s=0.2)), 30) as sock:
        sock.sendall(_PLAIN + b"\0")
        assert is_hung_up_on(sock)


def test_idle_callers_keep_no_peer_out_and_push_none_out(echo, opened):
    port = echo(b"")
    with call(port, b"") as early:
        early.send(14_000)
        early.write(bytes(7000))
        early.read(7000)
        idle = [opened.enter_context(socket.create_connection(("127.0.0.1", port), 30)) for _ in range(MAX_STRANGERS)]
        with call(port, b"") as late:
            assert comes_back(late)
        assert is_hung_up_on(idle[0])
        early.admit(30)
        early.write(WEIGHTS[:7000])
        assert early.read(7000) == WEIGHTS[:7000]


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "source/empty").mkdir(parents=True)
    (tmp_path / "source/model.pt").write_bytes(WEIGHTS)
    (tmp_path / "source/nothing").touch()
    return tmp_path / "source"


def test_a_checkpoint_travels_encrypted_and_only_for_the_holder_of_the_offer(checkpoint, tmp_path):
    offer = transfer.offer_transfer("127.0.0.1", None, tmp_path / "copy", sends=False)
    with pytest.raises(HandshakeError), transfer.connect(dataclasses.replace(offer, secret=b"another")):
        pass
    with Relay(offer.port) as relay, transfer.connect(dataclasses.replace(offer, port=relay.port)) as connection:
        transfer.send_pieces(connection, read_pieces(checkpoint))
        transfer.await_receipt(connection)
    assert sorted(os.listdir(tmp_path / "copy")) == ["empty", "model.pt", "nothing"]
    assert (tmp_path / "copy/model.pt").read_bytes() == WEIGHTS
    assert not [text for text in (b"weights", b"model.pt", offer.secret) if text in relay.seen]


def test_a_checkpoint_that_was_changed_on_its_way_is_not_taken(checkpoint):
    offer = transfer.offer_transfer("127.0.0.1", None, checkpoint, sends=True)
    with (
        Relay(offer.port, flips_at=len(WEIGHTS) // 2) as relay,
        transfer.connect(dataclasses.replace(offer, port=relay.port)) as connection,
        pytest.raises(OSError, match="bad record mac"),
    ):
        list(transfer.receive_pieces(connection))
