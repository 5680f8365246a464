"""A probe's port, on loopback, under callers that are not peers."""

import contextlib
import os
import socket
import threading

import pytest

from trainwire._net import messages
from trainwire._net.probe.prober import Prober
from trainwire._net.report import NO_SETTINGS, Outcome


@pytest.fixture
def listen():
    with contextlib.ExitStack() as cleanup:

        def listen(index, secret=b"secret"):
            prober = cleanup.enter_context(contextlib.closing(Prober(secret)))
            prober.handle(messages.Describe({}, NO_SETTINGS))
            return prober, prober.handle(messages.Listen(index, ("127.0.0.1",), (41000,))).ports[0]

        yield listen


def dial(prober, target, port):
    (link,) = prober.handle(messages.DialAll((messages.Dial(target, "127.0.0.1", (port,)),), patient=True)).links
    return link


def test_garbage_oversized_and_idle_callers_change_no_result(listen, capfd, caplog):
    (caller, _), (_, port) = listen(0), listen(1)
    with contextlib.ExitStack() as strays:
        for payload in [b"GET / HTTP/1.1\r\n\r\n" * 9, os.urandom(1 << 20), b"twp1", *[b""] * 400]:
            stray = strays.enter_context(socket.create_connection(("127.0.0.1", port), 5))
            with contextlib.suppress(OSError):
                stray.sendall(payload)
        assert dial(caller, 1, port).outcome is Outcome.OK
    assert capfd.readouterr().err == ""
    assert not caplog.records


def test_a_caller_without_the_secret_gets_no_byte(listen):
    _, port = listen(1)
    with socket.create_connection(("127.0.0.1", port), 5) as stranger:
        stranger.sendall(b"twp1" + os.urandom(32))
        assert stranger.recv(100) == b""


def test_another_host_of_the_job_is_recognised_in_the_targets_place(listen):
    (caller, _), (_, port) = listen(0), listen(2)
    link = dial(caller, 1, port)
    assert (link.outcome, link.answered_by) == (Outcome.WRONG_HOST, 2)


def test_another_runs_probe_is_not_taken_for_the_peer(listen):
    (caller, _), (_, port) = listen(0), listen(1, b"another secret")
    assert dial(caller, 1, port).outcome is Outcome.WRONG_HOST


def test_a_server_that_babbles_is_not_taken_for_the_peer(listen):
    caller, _ = listen(0)
    with socket.create_server(("127.0.0.1", 0)) as server:

        def babble():
            with server.accept()[0] as connection, contextlib.suppress(OSError):
                connection.sendall(os.urandom(1 << 20))

        threading.Thread(target=babble, daemon=True).start()
        assert dial(caller, 1, server.getsockname()[1]).outcome is Outcome.WRONG_HOST


def test_the_port_closes_when_measuring_ends(listen):
    prober, port = listen(0)
    prober.handle(messages.StopListening())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port), 5)
