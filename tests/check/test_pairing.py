"""The search for the hosts at fault, on made-up speeds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwire._net.check.rounds import Pairs
from trainwire._net.report import GroupResult


def search(speeds, smaller=(), speed_of=None):
    """A pair is as fast as its slower host, and fails if that has speed 0. Returns the verdict and the rounds."""
    hosts, results, rounds = range(len(speeds)), [], 0
    while rounds < 4 and (pairs := Pairs(hosts, results, smaller).next_round()):
        rounds += 1
        assert len({host for pair in pairs for host in pair}) == 2 * len(pairs)
        for pair in pairs:
            speed = speed_of(pair, rounds) if speed_of else min(speeds[host] for host in pair)
            results.append(GroupResult(pair, 2, rounds, int(speed * 1e9), 1.0, error="" if speed else "failed"))
    return Pairs(hosts, results, smaller).at_fault(), rounds


@pytest.mark.parametrize("bad_speed", [0, 1])
@pytest.mark.parametrize("bad", range(6))
def test_one_bad_host_of_six_is_found_in_two_rounds(bad, bad_speed):
    assert search([bad_speed if host == bad else 10 for host in range(6)]) == ([bad], 2)


def test_sound_hosts_need_one_round():
    assert search([10, 9, 11, 7, 8, 10]) == ([], 1)


@given(st.integers(3, 40).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n - 1))), st.sampled_from([0, 1, 4]))
def test_one_bad_host_is_found_among_any_number(sizes, bad_speed):
    count, bad = sizes
    assert search([bad_speed if host == bad else 10 for host in range(count)])[0] == [bad]


@given(st.lists(st.sampled_from([0, 1, 4, 8, 9, 10, 10]), min_size=3, max_size=20))
def test_no_sound_host_is_ever_blamed(speeds):
    assert all(speeds[host] < 5 for host in search(speeds)[0])


def test_two_bad_hosts_of_six_are_both_found():
    assert search([1, 10, 0, 10, 10, 10])[0] == [0, 2]


def test_nobody_is_blamed_when_every_pair_fails():
    assert search([0] * 6)[0] == []


def test_one_unusually_fast_pair_does_not_make_the_others_slow():
    assert search([10] * 8, speed_of=lambda pair, _: 100 if pair == (0, 1) else 10)[0] == []


def test_two_busy_moments_do_not_make_a_host_slow():
    assert search([10] * 6, speed_of=lambda pair, number: 4 if 3 in pair and number < 3 else 10)[0] == []


def test_a_host_with_fewer_gpus_may_be_slower_and_so_may_its_partner():
    assert search([10, 10, 10, 10, 10, 1], smaller={5})[0] == []


def test_the_pairs_of_a_host_that_has_since_failed_by_itself_count_against_nobody():
    results = [GroupResult((0, 1), 2, error="failed"), GroupResult((2, 3), 2, bytes=1, seconds=1)]
    pairs = Pairs([1, 2, 3], results)
    assert pairs.at_fault() == [] and any(1 in pair for pair in pairs.next_round())


def test_bus_bandwidth_is_that_of_nccl_tests():
    assert GroupResult((0, 1), ranks=16, bytes=2 * 10**9, seconds=0.5).bus_gbytes == pytest.approx(4 * 2 * 15 / 16)
