"""What a peer that is not trusted can and cannot do. Every socket here is this test's own, on loopback."""

import contextlib
import itertools
import os
import pickle
import socket
import struct
from pathlib import Path

import msgspec
import pytest
from msgspec.msgpack import encode
from msgspec.structs import asdict, replace

from tests.support import eventually
from trainwire._agent.protocol import events, requests
from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.stdio import describe_host
from trainwire._agent.worker.jobs import FunctionJob
from trainwire._agent.worker.specs import Framework, HostSpec, WorkerSpec
from trainwire._hosts.joined.agent import OwnSetup
from trainwire._hosts.joined.leader import Leader
from trainwire._hosts.joined.messages import Data, Goodbye, Hello, Welcome
from trainwire._hosts.joined.plain import Place, PlainHost, PlainWorker, digest, repickled, unpickled
from trainwire._hosts.joined.plain_agent import PlainAgent
from trainwire._hosts.joined.plain_client import PlainClient
from trainwire._link.channel import VERSION, AgentLostError, Channel, frame
from trainwire._link.connection import Connection
from trainwire._net.pin import Pin
from trainwire._run.config.hosts import HostGroup
from trainwire._run.storage.files import Piece
from trainwire._supervisor.pickling import pack_function

LENGTH = struct.Struct("!Q")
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
    line = Connection(sock)
    line.greet(b"", is_listener=False)
    line.send(message)
    return line.receive(Welcome | Goodbye)


def is_hung_up_on(sock):
    with contextlib.suppress(ConnectionError):
        while sock.recv(1 << 16):
            pass
    return True


def test_a_hello_that_is_a_pickle_gets_no_seat(leader, trap):
    with leader.dial() as sock:
        Connection(sock).greet(b"", is_listener=False)
        sock.sendall(LENGTH.pack(len(trap)) + trap)
        assert is_hung_up_on(sock)
    assert leader.seats == {}


def test_a_host_with_a_seat_is_hung_up_on_once_it_announces_a_huge_message(leader):
    with leader.dial() as sock:
        join(sock, hello())
        sock.sendall(LENGTH.pack(1 << 40))
        eventually(lambda: not leader.present and leader.seats[1]._latest)
        assert is_hung_up_on(sock)


def test_a_host_that_sends_faster_than_the_supervisor_reads_is_held_back_and_loses_nothing(leader):
    with leader.dial() as sock:
        join(sock, hello())
        seat, sent = eventually(lambda: leader.present)[1], 0
        seat.is_in_use = True
        line = Connection(sock)
        line.admit(silence_s=1)
        with pytest.raises(TimeoutError):
            while sent < 1000:
                line.send(Data(bytes([sent % 256]) * (1 << 18)))
                sent += 1
        assert [seat.read(0)[0] for _ in range(sent)] == [number % 256 for number in range(sent)]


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
    job = FunctionJob(Framework(), pack_function(asks_rank_zero, None))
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
        requests.FindProject(folder, "marker"),
        requests.FillWorkspace(folder),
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
    spec = {"place": asdict(PLACE) | changes, "servers": [], "connect_error": "", "resume_from": b""}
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
        self.received = []
        self.channel = Channel(lambda data: self.received.append(bytes(data)))
        self.client = PlainClient(self.channel, lambda: None, "node2")
        private = {"run_name": "private", "run_path": "/private", "storage": b"private", "staging": "/private/s"}
        more = {"tf_config": "", "connect_error": "", "resume_from": "/private/private", "shards": {"private": b""}}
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
        events.Asked(0, events.Share(0, None, b"/empty", (0, 0))),
    ) == [
        events.Raised("summary", "traceback", None, False),
        events.Returned(None),
        events.Reported(0, 0.0, {}, True, None),
        events.Asked(0, events.Share(0, None, b"-")),
    ]


@pytest.mark.parametrize(
    ("event", "rank"),
    [
        (events.Returned(None), 0),
        (events.Wrote(b"/path"), 1),
        (events.Asked(0, events.Share(0, {"%2E%2E/outside": (1, 1)})), 1),
        (events.Asked(0, events.NextCall(events.Returned(b"pickle"))), 1),
        (events.Asked(0, events.Meet("broadcast", pickle.dumps(Path("pickle")))), 1),
    ],
)
def test_without_a_secret_a_host_that_oversteps_is_dropped(agent, event, rank):
    assert "has sent what no agent would" in agent.says(event, rank=rank)


def test_without_a_secret_a_host_that_asks_without_end_is_dropped(agent):
    assert "takes no answer" in agent.says(*[events.Asked(0, events.ListCheckpoints(1 << 60))] * 10_001)


class Flood:
    """A stream that gives `first`, and then what `more` makes, without waiting for any acknowledgement."""

    def __init__(self, first, more):
        self.pieces, self.bytes = itertools.chain([first], map(more, itertools.count())), 0

    def read(self, connection):
        self.bytes += len(piece := next(self.pieces))
        if self.bytes > 1 << 28:
            raise AgentLostError("was read without end")
        return piece

    def write(self, connection, data):
        pass


def packet_of_output(number):
    heard = encode([(None, events.Output("stdout", "x" * (1 << 18), False))])
    return frame([VERSION, 0, number, [requests.Events(msgspec.Raw(heard))]])


@pytest.mark.parametrize("flood", [(LENGTH.pack(1 << 40), lambda _: bytes(1 << 18)), (b"", packet_of_output)])
def test_without_a_secret_a_host_that_sends_without_end_is_dropped(flood):
    client = PlainClient(Flood(*flood), lambda: None, "node2")
    assert "over 128 MiB at once" in eventually(lambda: client.loss)


def test_without_a_secret_a_host_that_waits_its_turn_may_send_any_amount(agent):
    line = events.Output("stdout", "x" * (10 << 20), False)
    for _ in range(15):
        assert agent.says(line) == [line]
        assert agent.channel.wait_for_room(30)


def test_without_a_secret_a_broadcast_runs_none_of_the_users_code_in_the_supervisor(trap):
    assert unpickled(trap) == b""


def test_without_a_secret_only_plain_data_is_broadcast():
    plain = {"path": "a", "sizes": [1, 2.5, None, True], "key": b"\0"}
    assert pickle.loads(repickled(unpickled(pickle.dumps(plain)))) == plain
    for value in (Path("a"), (1, 2), {1}):
        with pytest.raises(RuntimeError, match="needs TRAINWIRE_SECRET"):
            pickle.loads(repickled(unpickled(pickle.dumps(value))))
