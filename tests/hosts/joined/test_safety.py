"""What a peer that is not trusted can and cannot do. Every socket here is this test's own, on loopback."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import socket
import struct
from pathlib import Path

import msgspec
import pytest
from msgspec.msgpack import encode
from msgspec.structs import replace

from tests.support import eventually
from trainwire._agent.command.watched import CommandAgent
from trainwire._agent.protocol import events, requests
from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.server import AgentServer
from trainwire._agent.stdio import describe_host
from trainwire._agent.worker.jobs import FunctionJob
from trainwire._agent.worker.specs import Framework
from trainwire._background import in_background
from trainwire._hosts.joined.agent import OwnSetup
from trainwire._hosts.joined.commands import CommandClient
from trainwire._hosts.joined.leader import Leader
from trainwire._hosts.joined.member import Member
from trainwire._hosts.joined.messages import Data, Goodbye, RunHello, Welcome
from trainwire._hosts.joined.untrusted import UntrustedClient, UntrustingAgent, digest
from trainwire._hosts.launchers.job import Rendezvous
from trainwire._link.channel import VERSION, AgentLostError, Channel, frame
from trainwire._link.connection import Connection
from trainwire._net.pin import Pin
from trainwire._net.report import NetworkSettings
from trainwire._run.storage.files import Piece
from trainwire._supervisor.pickling import pack_function
from trainwire.collective import _plain_if_possible

LENGTH = struct.Struct("!Q")
PLACE = requests.WorkerPlace(0, 0, 1, 2, 0, 1, 1, 2, (1, 1), (), False, Pin((), {}), "", 0, True, (), "", False, False)
PREPARE = requests.Prepare(None, 1, False, b"")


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
    usual = RunHello(
        size=2, rank=1, job="job", name="node", process="process", facts=describe_host(), slots=0, has_job=True
    )
    return replace(usual, **changes)


@pytest.fixture
def leader():
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    rendezvous = Rendezvous(2, 0, ("node",), 1, keeps_port=True, may_return=True, secret=b"")
    leader = Leader(rendezvous, hello(rank=0, process="leader"), listener, lambda text: None)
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


def test_a_hello_that_is_a_pickle_is_not_admitted(leader, trap):
    with leader.dial() as sock:
        Connection(sock).greet(b"", is_listener=False)
        sock.sendall(LENGTH.pack(len(trap)) + trap)
        assert is_hung_up_on(sock)
    assert leader.members == {}


def test_a_host_that_was_admitted_is_hung_up_on_once_it_announces_a_huge_message(leader):
    with leader.dial() as sock:
        join(sock, hello())
        sock.sendall(LENGTH.pack(1 << 40))
        eventually(lambda: not leader.present and leader.members[1]._latest)
        assert is_hung_up_on(sock)


def test_a_host_that_sends_faster_than_the_supervisor_reads_is_held_back_and_loses_nothing(leader):
    with leader.dial() as sock:
        join(sock, hello())
        member, sent = eventually(lambda: leader.present)[1], 0
        member.is_in_use = True
        line = Connection(sock)
        line.admit(silence_s=1)
        with pytest.raises(TimeoutError):
            while sent < 1000:
                line.send(Data(bytes([sent % 256]) * (1 << 18)))
                sent += 1
        assert [member.read(0)[0] for _ in range(sent)] == [number % 256 for number in range(sent)]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"job": "other"}, "another job"), ({"size": 3}, "counts 3"), ({"rank": 0}, "both claim"), ({}, "already")],
)
def test_a_host_that_does_not_belong_is_told_why(leader, changes, reason):
    with leader.dial() as first, leader.dial() as second:
        join(first, hello())
        eventually(lambda: leader.present)
        goodbye = join(second, hello(process="second", **changes))
        assert reason in (goodbye.finding.headline if goodbye.finding else goodbye.text)
        assert leader.present[1].hello.process == "process"


def test_a_member_that_takes_its_outcome_after_the_leader_has_hung_up_goes_on():
    listener = socket.create_server(("127.0.0.1", 0))
    rendezvous = Rendezvous(2, 0, ("127.0.0.1",), listener.getsockname()[1], secret=b"")
    agent = CommandAgent(NetworkSettings(), may_check=False)
    member = Member(
        dataclasses.replace(rendezvous, rank=1),
        hello(),
        lambda secret: AgentServer(functools.partial(agent.connect, secret)),
        print,
    )
    with contextlib.closing(member):
        with contextlib.closing(Leader(rendezvous, hello(rank=0, process="leader"), listener, print)) as leader:
            following = in_background(member.follow)
            (stream,) = leader.gather(lambda count: False, 0).values()
            stream.is_in_use = True
            with contextlib.closing(CommandClient(stream)) as client:
                client.call(requests.Conclude(b"outcome")).result(30)
        assert following.exception(30)
        member.outlast_silence()
        assert agent.outcome.result(0) == b"outcome"


def asks_rank_zero():
    import trainwire

    try:
        trainwire.collective.broadcast_from_rank_zero(None)
    except RuntimeError as error:
        print(error)


@pytest.fixture
def supervisor(tmp_path):
    """It speaks the full protocol, payloads and all, to the agent of a host that has no secret."""
    job = FunctionJob(Framework(), pack_function(asks_rank_zero, None))
    server = UntrustingAgent.serve(OwnSetup(job, storage_path=tmp_path, run_name="run"), b"probe")
    client = AgentClient(server.channel)
    yield client
    client.close()
    server.stop()


@pytest.fixture
def watcher():
    """The same, to the agent of a command under `exec`."""
    server = AgentServer(lambda send: CommandAgent(NetworkSettings(), may_check=False).connect(b"probe", send))
    with contextlib.closing(AgentClient(server.channel)) as client:
        yield client
    server.stop()


@pytest.mark.parametrize("agent_of", ["supervisor", "watcher"])
def test_without_a_secret_an_agent_takes_no_path(request, agent_of, tmp_path):
    folder, client = os.fsencode(tmp_path / "kept"), request.getfixturevalue(agent_of)
    os.mkdir(folder)
    for call in (
        requests.FindProject(folder, "marker"),
        requests.FillWorkspace(folder),
        requests.WritePieces(folder, [Piece(b"file", 0, b"data")]),
        requests.ReadPieces("reader", folder),
        requests.RemoveFolder(folder),
        requests.OpenTransfer("127.0.0.1", None, folder, True),
        requests.StartDetached(["train.py"], "run", str(tmp_path), str(tmp_path), {}),
    ):
        assert client.call(call).result(30).error, call
    assert os.listdir(folder) == []


def test_under_exec_an_agent_starts_no_worker(watcher, trap):
    for call in (PREPARE, requests.StartWorkers([PLACE], job=trap, inputs=trap)):
        assert "only watched" in watcher.call(call).result(30).error


@pytest.mark.parametrize(
    "changes",
    [
        {"pin": Pin((), {"GLOO_SOCKET_IFNAME": "eth0 $(id)"})},
        {"store_ip": "example; id"},
        {"servers": ("example; id",)},
    ],
)
def test_without_a_secret_a_workers_variables_are_only_numbers_addresses_and_interfaces(supervisor, changes):
    assert not supervisor.call(PREPARE).result(30).error
    assert supervisor.call(requests.StartWorkers([dataclasses.replace(PLACE, **changes)])).result(30).error
    assert not supervisor.call(requests.StartWorkers([PLACE])).result(30).error


@pytest.mark.parametrize(
    "pin",
    [
        {"ips": [], "variables": {"LD_PRELOAD": "x.so"}},
        {"ips": [], "variables": {}, "confinement": {"ips": ["../x"], "ports": [2000, 3000]}},
    ],
)
def test_a_pin_that_names_anything_else_cannot_even_be_read(pin):
    with pytest.raises(msgspec.ValidationError, match="pin"):
        msgspec.msgpack.decode(encode(vars(PLACE) | {"pin": pin}), type=requests.WorkerPlace)


@pytest.mark.parametrize(
    "answer", [lambda trap: events.Value(payload=trap), lambda trap: events.Refusal("no", payload=trap)]
)
def test_without_a_secret_an_agent_runs_its_own_job_and_unpickles_no_answer(supervisor, trap, tmp_path, answer):
    (tmp_path / "planted.py").write_text(f"import os; os.mkdir({str(tmp_path / 'sprung')!r})")
    supervisor.call(replace(PREPARE, preload="planted", variables={"PYTHONPATH": str(tmp_path)}, cwd=bytes(tmp_path)))
    start = requests.StartWorkers([PLACE], job=trap, inputs=trap)
    assert "is not in" in supervisor.call(replace(start, resume_from=digest("../other/one"))).result(30).error
    supervisor.call(start)

    def heard(kind):
        return eventually(lambda: [event for _, event in supervisor.take_events() if isinstance(event, kind)])[0]

    supervisor.tell([(1, events.Answer(heard(events.Asked).number, answer(trap)))])
    assert heard(events.Output).text.endswith(("needs TRAINWIRE_SECRET on every host.", "no"))


class FakeAgent:
    """It keeps what a supervisor without a secret sends, and says whatever the test likes."""

    def __init__(self, connect=lambda channel: UntrustedClient(channel, lambda: None, "node2")):
        self.received = []
        self.channel = Channel(lambda data: self.received.append(bytes(data)))
        self.client = connect(self.channel)
        self.client.call(requests.StartWorkers([PLACE], *[b"/private"] * 4, "private", *[b"private"] * 3))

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
    staging, sources = b"/private/.staging-private/attempt0", requests.Sources(b"/private", [])
    agent.client.call(requests.Prepare(None, 1, False, staging, "private", {"private": ""}, b"/private", sources))
    refused = agent.client.call(requests.WritePieces(b"/private", [Piece(b"private", 0, b"private")]))
    assert "needs TRAINWIRE_SECRET" in refused.result(0).error
    listed = events.ListedCheckpoint("one", b"/private", {}, "COMMITTED")
    answers = [
        events.Fetched(b"/private"),
        events.Listed(True, [listed]),
        events.Value(payload=b"private"),
        events.PackedBatches([b"private"]),
        events.Refusal("no", payload=b"private"),
    ]
    agent.client.tell([(1, events.Answer(0, answer)) for answer in answers])
    eventually(lambda: len(agent.received) == 3)
    assert b"private" not in b"".join(agent.received)


def test_without_a_secret_a_supervisor_takes_no_pickle_and_no_path(agent, trap):
    assert agent.says(
        events.Raised("summary", "traceback", trap, False),
        events.Returned(trap),
        events.Reported(0, 0.0, {}, True, "../elsewhere"),
        events.Asked(0, events.Share(0, None, b"/empty", (0, 0))),
        events.Asked(1, events.Meet("broadcast", events.Value(payload=trap))),
    ) == [
        events.Raised("summary", "traceback", None, False),
        events.Returned(None),
        events.Reported(0, 0.0, {}, True, None),
        events.Asked(0, events.Share(0, None, b"-")),
        events.Asked(1, events.Meet("broadcast")),
    ]


@pytest.mark.parametrize(
    ("event", "rank"),
    [
        (events.Returned(None), 0),
        (events.Wrote(b"/path"), 1),
        (events.Asked(0, events.Share(0, {"%2E%2E/outside": (1, 1)})), 1),
        (events.Asked(0, events.NextCall(events.Returned(b"pickle"))), 1),
    ],
)
def test_without_a_secret_a_host_that_oversteps_is_dropped(agent, event, rank):
    assert "has sent what no agent would" in agent.says(event, rank=rank)


@pytest.mark.parametrize(
    "event", [events.Returned(b"pickle"), events.Raised("", "", b"pickle", False), events.Reported(0, 0.0, {})]
)
def test_under_exec_a_host_that_says_more_than_a_watcher_knows_is_dropped(event):
    assert "has sent what no agent would" in FakeAgent(CommandClient).says(event)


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
    client = UntrustedClient(Flood(*flood), lambda: None, "node2")
    assert "over 128 MiB at once" in eventually(lambda: client.loss)


def test_without_a_secret_a_host_that_waits_its_turn_may_send_any_amount(agent):
    line = events.Output("stdout", "x" * (10 << 20), False)
    for _ in range(15):
        assert agent.says(line) == [line]
        assert agent.channel.wait_for_room(30)


def test_without_a_secret_only_plain_data_is_broadcast():
    plain = {"path": "a", "sizes": [1, 2.5, None, True], "key": b"\0"}
    assert msgspec.msgpack.decode(_plain_if_possible(plain).plain) == plain
    others = (Path("a"), (1, 2), {1}, [type("Config", (dict,), {})(lr=1)], 1 << 70)
    assert [_plain_if_possible(value).plain for value in others] == [b""] * len(others)
