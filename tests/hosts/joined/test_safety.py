"""What a peer that is not trusted can and cannot do. Every socket here is this test's own, on loopback."""

import contextlib
import os
import pickle
import socket
import struct
import threading
from pathlib import Path

import msgspec
import pytest
from msgspec.msgpack import encode
from msgspec.structs import asdict, replace

from tests.support import eventually
from trainwire._agent.stdio import describe_host
from trainwire._background import in_background
from trainwire._config.group import HostGroup
from trainwire._hosts.joined import wire
from trainwire._hosts.joined.agent import OwnSetup
from trainwire._hosts.joined.leader import Leader
from trainwire._hosts.joined.messages import Data, Goodbye, Hello, Welcome
from trainwire._hosts.joined.plain import Place, PlainHost, PlainWorker, digest, repickled, unpickled
from trainwire._hosts.joined.plain_agent import PlainAgent
from trainwire._hosts.joined.plain_client import PlainClient
from trainwire._hosts.joined.wire import SecretError, Wire
from trainwire._net.pin import Pin
from trainwire._protocol import events, requests
from trainwire._protocol.channel import Channel
from trainwire._protocol.client import AgentClient
from trainwire._storage.files import Piece
from trainwire._supervisor.pickling import pack_function
from trainwire._worker.process import Job
from trainwire._worker.specs import Framework, HostSpec, WorkerSpec

SECRET = b"only-this-test-knows-it"
PLACE = Place(0, 0, 1, 2, 0, 1, 1, 2, (), False, Pin((), {}), "", 0, True)


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def trap(tmp_path):
    yield pickle.dumps(Trap(tmp_path / "sprung"))
    assert not (tmp_path / "sprung").exists()


@pytest.fixture
def pair():
    with contextlib.ExitStack() as opened:

        def connected():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                caller = opened.enter_context(socket.create_connection(listener.getsockname()))
                return caller, opened.enter_context(listener.accept()[0])

        yield connected


def greet_both(member, leader, secrets):
    """What each end raised."""
    ends = [in_background(member.greet, secrets[0], False), in_background(leader.greet, secrets[1], True)]
    return [end.exception(30) for end in ends]


def relay(source, target, seen):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            seen += data
            target.sendall(data)


def test_with_a_secret_neither_it_nor_a_message_shows_on_the_wire(pair):
    (near, left), (right, far), seen = pair(), pair(), bytearray()
    for ends in ((left, right), (right, left)):
        threading.Thread(target=relay, args=(*ends, seen), daemon=True).start()
    member, leader, weights = Wire(near), Wire(far), Data(b"weights" * 500_000)
    assert greet_both(member, leader, [SECRET, SECRET]) == [None, None]
    leader.admit()
    in_background(member.send, weights)
    assert leader.receive(Data) == weights
    assert len(seen) > len(weights.packet) and b"weights" not in seen and SECRET not in seen


@pytest.mark.parametrize("secrets", [(SECRET, b"another"), (SECRET, b""), (b"", SECRET)])
def test_hosts_with_different_secrets_both_say_so(pair, secrets):
    errors = greet_both(*map(Wire, pair()), secrets)
    assert [type(error) for error in errors] == [SecretError, SecretError]


def test_a_proof_does_not_hold_for_another_handshake(pair):
    """As behind a proxy that ends TLS, and passes on what is inside."""
    (near, left), (right, far) = pair(), pair()
    ends = [in_background(Wire(near).greet, SECRET, False), in_background(Wire(far).greet, SECRET, True)]
    inner, outer = Wire(left), Wire(right)
    right.sendall(inner._read(len(wire._SECURE)))
    left.sendall(outer._read(len(wire._SECURE)))
    inner._shake_hands(is_leader=True)
    outer._shake_hands(is_leader=False)
    outer._write(inner._read(32))
    inner._write(outer._read(32))
    assert [type(end.exception(30)) for end in ends] == [SecretError, SecretError]


def hello(**changes):
    return replace(Hello(2, 1, "job", "", "process", describe_host(), 0, True), **changes)


@pytest.fixture
def leader():
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    leader = Leader(HostGroup("", 2), hello(rank=0), listener, lambda text: None)
    leader.dial = lambda: socket.create_connection(listener.getsockname(), 30)
    with contextlib.closing(leader):
        yield leader


def join(sock, message):
    line = Wire(sock)
    line.greet(b"", is_leader=False)
    line.send(message)
    return line.receive(Welcome | Goodbye)


def is_hung_up_on(sock):
    with contextlib.suppress(ConnectionError):
        while sock.recv(1 << 16):
            pass
    return True


def test_a_caller_that_sends_too_much_or_nonsense_is_hung_up_on_at_once(leader, trap, monkeypatch):
    monkeypatch.setattr(wire, "ADMISSION_S", 600)
    greeting, length = wire._PLAIN, struct.Struct("!Q").pack
    for data in (b"GET / HTTP/1.1\r\n" * 4, greeting + length(1 << 40), greeting + length(len(trap)) + trap):
        with leader.dial() as sock:
            sock.sendall(data)
            assert is_hung_up_on(sock)
    assert leader.seats == {}


def test_a_caller_that_stalls_is_hung_up_on(leader, monkeypatch):
    monkeypatch.setattr(wire, "ADMISSION_S", 0.2)
    with leader.dial() as sock:
        sock.sendall(wire._PLAIN + b"\0")
        assert is_hung_up_on(sock)


def test_idle_callers_keep_no_host_out(leader, monkeypatch):
    monkeypatch.setattr(wire, "ADMISSION_S", 600)
    with contextlib.ExitStack() as opened:
        idle = [opened.enter_context(leader.dial()) for _ in range(270)]
        assert join(opened.enter_context(leader.dial()), hello()).rank == 1
        assert is_hung_up_on(idle[0])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"job": "other"}, "another job"), ({"size": 3}, "same --nnodes"), ({"rank": 0}, "from 1"), ({}, "already")],
)
def test_a_host_that_does_not_belong_is_told_why(leader, changes, reason):
    with leader.dial() as first, leader.dial() as second:
        join(first, hello())
        eventually(lambda: leader.present)
        assert reason in join(second, hello(process="second", **changes)).text
        assert leader.present[1].hello.process == "process"


def asks_rank_zero():
    import trainwire

    try:
        trainwire.collective.broadcast_from_rank_zero(None)
    except RuntimeError as error:
        print(error)


@pytest.fixture
def supervisor(tmp_path):
    """It speaks the full protocol, pickles and all, to the agent of a host that has no secret."""
    job = Job(Framework(), pack_function(asks_rank_zero, None))
    server = PlainAgent.start(OwnSetup(job, storage_path=tmp_path, run_name="run"), b"probe")
    client = AgentClient(server.channel)
    yield client
    client.close()
    server.stop()


def test_without_a_secret_an_agent_takes_no_pickle_and_no_path(supervisor, trap, tmp_path):
    folder = os.fsencode(tmp_path / "kept")
    os.mkdir(folder)
    for request in (
        requests.Prepare(trap),
        requests.StartWorkers(trap, [trap]),
        requests.FindWorkingDirectory(trap),
        requests.WritePieces(folder, [Piece(b"file", 0, b"data")]),
        requests.ReadPieces("reader", folder),
        requests.RemoveFolder(folder),
        requests.OpenTransfer("127.0.0.1", None, folder, True),
    ):
        assert supervisor.call(request).result(30).error, request
    assert os.listdir(folder) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"pin": {"ips": [], "variables": {"LD_PRELOAD": "x.so"}}},
        {"pin": {"ips": [], "variables": {"GLOO_SOCKET_IFNAME": "eth0 $(id)"}}},
        {"pin": {"ips": [], "variables": {}, "confinement": {"ips": ["../x"], "ports": [2000, 3000]}}},
        {"store_ip": "example; id"},
        {"staging": "/tmp"},
    ],
)
def test_without_a_secret_a_workers_variables_are_only_numbers_addresses_and_interfaces(supervisor, changes):
    assert not supervisor.call(requests.Prepare(encode(PlainHost([], 1, b"", 0, False)))).result(30).error
    spec = {"place": asdict(PLACE) | changes, "servers": [], "doubt": "", "resume_from": b""}
    assert "$.place" in supervisor.call(requests.StartWorkers(b"", [encode(spec)])).result(30).error


def test_without_a_secret_an_agent_runs_its_own_job_and_unpickles_no_answer(supervisor, trap):
    supervisor.call(requests.Prepare(encode(PlainHost([], 1, b"", 0, False))))
    elsewhere = PlainWorker(PLACE, [], "", digest("../other/checkpoint_000000"))
    assert "is not in" in supervisor.call(requests.StartWorkers(trap, [encode(elsewhere)])).result(30).error
    supervisor.call(requests.StartWorkers(trap, [encode(PlainWorker(PLACE, [], "", b""))]))

    def heard(kind):
        return eventually(lambda: [event for _, event in supervisor.take_events() if isinstance(event, kind)])[0]

    supervisor.send(requests.Orders([(1, events.Answer(heard(events.Asked).number, trap))]))
    assert "Host 0's answer cannot be used" in heard(events.Output).text


class FakeAgent:
    """It keeps what a supervisor without a secret sends, and says whatever the test likes."""

    def __init__(self):
        self.received, self.warnings = [], []
        self.channel = Channel(lambda data: self.received.append(bytes(data)))
        self.client = PlainClient(self.channel, lambda: None, self.warnings.append)
        private = {"run_name": "private", "run_path": "/private", "storage": b"private", "staging": "/private/s"}
        more = {"tf_config": "", "doubt": "", "resume_from": "/private/private", "shards": {"private": b""}}
        spec = WorkerSpec(**asdict(PLACE), **private, **more, metadata={"private": 1})
        self.client.call(requests.StartWorkers(b"private", [pickle.dumps(spec)]))

    def says(self, *heard, rank=1):
        self.channel.send(requests.Events(msgspec.Raw(encode([(rank, event) for event in heard]))))
        taken = eventually(lambda: self.client.take_events() or self.client.loss)
        return taken if self.client.loss else [event for _, event in taken]


@pytest.fixture
def agent():
    agent = FakeAgent()
    yield agent
    agent.client.close()


def test_without_a_secret_a_supervisor_sends_no_job_path_or_file(agent):
    host = HostSpec("private", {}, 1, "/private", "/private/.staging-private/attempt0", None, True, False)
    agent.client.call(requests.Prepare(pickle.dumps(host)))
    refused = agent.client.call(requests.WritePieces(b"/private", [Piece(b"private", 0, b"private")]))
    assert "needs TRAINWIRE_SECRET" in refused.result(0).error
    agent.says(events.Asked(0, events.Fetch("checkpoint")))
    agent.client.send(requests.Orders([(1, events.Answer(0, pickle.dumps("/private")))]))
    eventually(lambda: len(agent.received) == 3)
    assert b"private" not in b"".join(agent.received)


def test_without_a_secret_a_supervisor_takes_no_pickle_and_no_path(agent, trap):
    assert agent.says(
        events.Raised("summary", "traceback", trap, False),
        events.Returned(trap),
        events.Reported(0, 0.0, {}, True, "../elsewhere"),
        events.Asked(0, events.Share(0, None, b"/etc", (1, 1))),
    ) == [
        events.Raised("summary", "traceback", None, False),
        events.Returned(None),
        events.Reported(0, 0.0, {}, True, None),
        events.Asked(0, events.Share(0)),
    ]


@pytest.mark.parametrize(
    ("event", "rank"),
    [
        (events.Returned(None), 0),
        (events.Asked(0, events.Share(0, {"%2E%2E/outside": (1, 1)})), 1),
        (events.Asked(0, events.NextCall(events.Returned(b"pickle"))), 1),
        (events.Asked(0, events.Meet("broadcast", pickle.dumps(Path("pickle")))), 1),
    ],
)
def test_without_a_secret_a_host_that_oversteps_is_dropped(agent, event, rank):
    assert "has sent what no agent would" in agent.says(event, rank=rank)


def test_without_a_secret_only_plain_data_is_broadcast():
    plain = {"path": "a", "sizes": [1, 2.5, None, True], "key": b"\0"}
    assert pickle.loads(repickled(unpickled(pickle.dumps(plain)))) == plain
    for value in (Path("a"), (1, 2), {1}):
        with pytest.raises(RuntimeError, match="needs TRAINWIRE_SECRET"):
            pickle.loads(repickled(unpickled(pickle.dumps(value))))
