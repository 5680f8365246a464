"""Hosts that were started by hand, with the mistakes that people make."""

from tests.lab import networks
from tests.support import eventually


def doctor(host, size, rank, timeout=20, **env):
    flags = f"--nnodes {size} --node-rank {rank} --master-addr 10.77.0.1 --timeout {timeout}"
    return host.start(f"trainwire doctor {flags}", **env)


def assert_all_fail_with(started, *texts):
    for result in [process.wait() for process in started]:
        assert result.code == 1
        assert all(text in result.output for text in texts), result.output


def test_a_host_that_never_shows_up_is_named_by_its_rank_on_all_the_others(lab):
    head, second, _ = networks.lan(lab, 3)
    started = [doctor(second, 3, 1), doctor(head, 3, 0, timeout=4)]
    assert_all_fail_with(started, "s more for rank 2 to start", "rank 2 did not show up within 4 s", "(host-missing)")


def test_a_missing_head_is_named_with_what_was_seen(lab):
    _, second = networks.lan(lab)
    assert_all_fail_with([doctor(second, 2, 1, timeout=1)], "rank 0 did not show up", "10.77.0.1:29500: refused")


def test_two_hosts_with_one_rank(lab):
    head, second, third = networks.lan(lab, 3)
    assert_all_fail_with([doctor(second, 3, 1), doctor(third, 3, 1), doctor(head, 3, 0)], "both claim to be rank 1")


def test_two_hosts_that_both_think_they_are_the_head(lab):
    assert_all_fail_with([doctor(host, 2, 0) for host in networks.lan(lab)], "both claim to be rank 0")


def test_host_counts_that_differ(lab):
    head, second = networks.lan(lab)
    assert_all_fail_with([doctor(head, 2, 0), doctor(second, 3, 1)], "node1 counts 2", "counts 3", "(hosts-disagree)")


def test_strays_and_wrong_secrets_are_turned_away_and_the_rendezvous_goes_on(lab):
    head, second = networks.lan(lab)
    leader = doctor(head, 2, 0, TRAINWIRE_SECRET="ours")
    eventually(lambda: "29500" in head.sh("ss -ltn"))
    second.run(["bash", "-c", "head -c 3000000 /dev/urandom >/dev/tcp/10.77.0.1/29500"])
    second.start(["bash", "-c", "exec 3<>/dev/tcp/10.77.0.1/29500; sleep 60"])
    assert_all_fail_with([doctor(second, 2, 1)], "has a TRAINWIRE_SECRET, but this host has none")
    assert_all_fail_with([doctor(second, 2, 1, TRAINWIRE_SECRET="theirs")], "has another TRAINWIRE_SECRET")
    assert doctor(second, 2, 1, TRAINWIRE_SECRET="ours").wait().code == 0
    assert leader.wait().code == 0


def test_a_port_in_use_is_named(lab):
    head, _ = networks.lan(lab)
    head.start(["python", "-m", "http.server", "29500"])
    eventually(lambda: "29500" in head.sh("ss -ltn"))
    assert_all_fail_with([doctor(head, 2, 0)], "cannot listen on port 29500", "(port-in-use)")
