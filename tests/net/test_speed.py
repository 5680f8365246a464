"""Timing a stream, on a made-up clock and a made-up link of 500 Mbit/s."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from trainwire._net.probe import protocol, sockets
from trainwire._net.probe.prober import Dialer
from trainwire._net.report import Host, Link, Outcome

BYTES_PER_MS = 62_500


def timed(wakings, monkeypatch):
    """`wakings`: for each time that the reader runs, the milliseconds since the last and the bytes that came."""
    now = unread = 0

    async def receive(sock, sink):
        nonlocal now, unread
        if not unread:
            milliseconds, unread = next(wakings)
            now += milliseconds / 1000
        size = min(unread, len(sink))
        now, unread = now + size / 1e9, unread - size
        return size

    async def drain():
        asyncio.get_running_loop().sock_recv_into = receive
        return await protocol._drain(None, 0.04)

    monkeypatch.setattr(protocol, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(sockets, "unread_bytes", lambda sock: unread, raising=False)
    return asyncio.run(drain())


def steady(count):
    return [(1 - BYTES_PER_MS / 1e6, BYTES_PER_MS)] * count


@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param([*steady(15), (8, BYTES_PER_MS)], id="the sender often waits for a CPU"),
        pytest.param([*steady(20), (40, 10 * BYTES_PER_MS)], id="the reader waits, and its buffer fills"),
        pytest.param([(0, 40 * BYTES_PER_MS), *steady(1000)], id="a backlog at the start"),
        pytest.param([*steady(1), (0, 4 * BYTES_PER_MS), *steady(1000)], id="a shaper's burst"),
    ],
)
def test_a_disturbed_stream_shows_the_speed_of_its_link(pattern, monkeypatch):
    assert timed(itertools.cycle(pattern), monkeypatch) == pytest.approx(500, rel=0.02)


def test_a_link_that_mostly_waits_for_lost_packets_is_slow(monkeypatch):
    assert timed(itertools.cycle([*steady(10), (200, BYTES_PER_MS)]), monkeypatch) < 50


def test_each_direction_counts_at_its_best_and_the_round_trip_at_its_shortest(monkeypatch):
    speeds = {protocol.Order.DOWNLOAD: [480, 300], protocol.Order.UPLOAD: [300, 480]}

    async def stream(self, link, order, seconds):
        return speeds[order].pop(0), 0.0001

    async def time_twice():
        dialer = Dialer(Host("node", ()), 0, b"secret")
        return await dialer.time_link(await dialer.time_link(Link(0, 1, "10.1.0.2", 1, Outcome.OK, rtt_ms=20.0)))

    monkeypatch.setattr(Dialer, "_stream", stream)
    link = asyncio.run(time_twice())
    assert (link.mbit, link.rtt_ms) == (480, 0.1)
