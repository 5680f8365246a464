import os
import socket
import threading

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import eventually
from trainwire._agent.agent import HostAgent
from trainwire._agent.protocol import requests
from trainwire._agent.protocol.client import AgentClient
from trainwire._link import channel
from trainwire._link.channel import AgentLostError, Channel
from trainwire._run.storage.files import Piece


class Numbered(msgspec.Struct):
    number: int
    padding: bytes = b""


def end(**options):
    heard = []
    return Channel(lambda data: heard.append(msgspec.msgpack.decode(data, type=Numbered).number), **options), heard


MOVES = st.tuples(st.sampled_from(["send", "read", "deliver", "break"]), st.integers(0, 1), st.integers(1, 60))


@given(st.lists(MOVES, min_size=30, max_size=200))
def test_messages_arrive_once_and_in_order_wherever_the_connection_breaks(moves):
    (ends, heard), sent, wires, connection = zip(end(), end(), strict=True), [0, 0], [b"", b""], 0
    for move, side, size in [*moves, *((last, side, 10**6) for last in ("read", "deliver") for side in (0, 1))]:
        if move == "send":
            ends[side].send(Numbered(sent[side]))
            sent[side] += 1
        elif move == "read":
            wires[side] += ends[side].read(connection, 0)
        elif move == "deliver":
            ends[1 - side].write(connection, wires[side][:size])
            wires[side] = wires[side][size:]
        else:
            wires, connection = [b"", b""], connection + 1
    assert heard == (list(range(sent[1])), list(range(sent[0])))


def test_a_reader_that_is_busy_makes_the_sender_wait_but_still_hears_it():
    is_busy = True
    (sender, _), (reader, heard) = end(), end(is_busy=lambda: is_busy)

    def exchange():
        reader.write(0, sender.read(0, 0))
        sender.write(0, reader.read(0, 0))

    sender.send(Numbered(7, bytes(1 << 20)))
    exchange()
    assert (heard, sender.wait_for_room(0)) == ([7], False)
    is_busy = False
    exchange()
    assert (heard, sender.wait_for_room(0)) == ([7], True)


def test_another_version_is_refused_by_name(monkeypatch):
    packet = end()[0].read(0, 0)
    monkeypatch.setattr(channel, "VERSION", channel.VERSION + 1)
    with pytest.raises(AgentLostError, match="another release of trainwire"):
        end()[0].write(0, packet)


class BreakingSockets:
    """A real socket to an agent, which is cut each time that so many bytes have been written."""

    def __init__(self, server, budgets):
        self.sockets, self.server, self.budgets, self.lock = {}, server, budgets, threading.Lock()

    def dial(self, connection):
        with self.lock:
            if connection not in self.sockets:
                self.sockets[connection], theirs = socket.socketpair()
                for move in (
                    lambda: self.server.write(connection, self.receive(theirs)),
                    lambda: theirs.sendall(self.server.read(connection)),
                ):
                    threading.Thread(target=self.pump, args=(move,), daemon=True).start()
            return self.sockets[connection]

    def pump(self, move):
        try:
            while True:
                move()
        except (ConnectionError, AgentLostError):
            return

    def receive(self, sock):
        if data := sock.recv(1 << 16):
            return data
        raise ConnectionResetError

    def read(self, connection):
        return self.receive(self.dial(connection))

    def write(self, connection, data):
        sock = self.dial(connection)
        if connection < len(self.budgets) and len(data) > self.budgets[connection]:
            sock.sendall(data[: self.budgets[connection]])
            sock.shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        sock.sendall(data)


def test_a_real_agent_carries_out_each_call_once_over_a_socket_that_breaks(tmp_path):
    handled = []

    class Counting(HostAgent):
        def handle(self, request):
            handled.append(request.pieces[0].path)
            return super().handle(request)

    server = Counting.start(b"secret", {})
    client = AgentClient(stream := BreakingSockets(server.channel, budgets=[5, 3000, 9000]))
    try:
        pieces = [[Piece(b"file%d" % n, data=bytes(10_000))] for n in range(20)]
        calls = [client.call(requests.WritePieces(os.fsencode(tmp_path), batch)) for batch in pieces]
        eventually(lambda: all(call.done() for call in calls))
        assert [call.result().error for call in calls] == [""] * 20
        assert handled == [batch[0].path for batch in pieces]
        assert (len(list(tmp_path.iterdir())), len(stream.sockets), client.loss) == (20, 4, "")
    finally:
        client.close()
        server.stop()
