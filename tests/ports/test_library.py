"""The C library by itself, both preloaded and attached to a process that is running."""

import subprocess
import textwrap

import pytest

from tests.support import require, write
from trainwire._net.ports import LIBRARY, preload_variables, rules_variable, tunnel_variable

DETOURS = [("192.168.9.9", 20000, 20009, "10.0.0.1"), ("fd99::9", 20000, 20009, "fd00::1")]
PRELUDE = """
import errno, os, socket, subprocess, sys, threading
from socket import AF_INET, AF_INET6, SOL_SOCKET, SO_REUSEADDR, SO_REUSEPORT
from trainwire._net.ports import obey_rules
obey_rules()
RANGE = range(20000, 20040)

def bound(ip, port=0, kind=socket.SOCK_STREAM, options=()):
    sock = socket.socket(AF_INET6 if ":" in ip else AF_INET, kind)
    for option in options:
        sock.setsockopt(SOL_SOCKET, option, 1)
    sock.bind((ip, port))
    return sock

def port(sock):
    return sock.getsockname()[1]

def error_of(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return error.errno
"""
USERS_LIBRARY = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
int bind(int fd, const void *address, unsigned size) {
    write(1, "theirs\\n", 7);
    return ((int (*)(int, const void *, unsigned))dlsym(RTLD_NEXT, "bind"))(fd, address, size);
}
"""


@pytest.fixture(params=["preloaded", "attached"])
def check(request, lab):
    require(LIBRARY.exists(), "the library is not built: run `python hatch_build.py`")
    host = lab.host("node")
    lab.plug(host, "eth0", "lan", "10.0.0.1/24", "10.0.0.2/24", "fd00::1/64")

    def check(script, **env):
        env |= rules_variable(["10.0.0.1", "fd00::1"], (20000, 20039), DETOURS)
        env |= preload_variables(env) if request.param == "preloaded" else {}
        result = host.run(["python", "-c", PRELUDE + textwrap.dedent(script)], **env)
        assert result.code == 0, result.output
        return result.output

    return check


def test_the_jobs_listeners_land_in_the_range_and_other_sockets_are_left_alone(check):
    check("""
        for ip in ("10.0.0.1", "fd00::1", "::ffff:10.0.0.1", "0.0.0.0", "::"):
            assert port(bound(ip)) in RANGE, ip
        for ip in ("127.0.0.1", "::1", "10.0.0.2"):
            assert port(bound(ip)) not in RANGE, ip
        assert port(bound("10.0.0.1", kind=socket.SOCK_DGRAM)) not in RANGE
        assert port(server := bound("10.0.0.1", 8080)) == 8080
        assert error_of(bound, "10.0.0.1", 8080) == errno.EADDRINUSE
        assert error_of(server.bind, ("10.0.0.1", 0)) == errno.EINVAL
        server.listen()
        assert port(socket.create_connection(("10.0.0.1", 8080))) not in RANGE
        socket.socket(socket.AF_UNIX).bind("/mnt/a-long-enough-path-for-any-family")
    """)


def test_only_a_peers_own_address_at_its_own_ports_is_redirected(check):
    check("""
        servers = [socket.create_server(("", n), family=AF_INET6, dualstack_ipv6=True) for n in (20009, 20010)]
        ways = {"192.168.9.9": "10.0.0.1", "::ffff:192.168.9.9": "::ffff:10.0.0.1", "fd99::9": "fd00::1"}
        for ip, outside in ways.items():
            assert socket.create_connection((ip, 20009)).getpeername()[0] == outside
            assert error_of(socket.create_connection, (ip, 20010)) == errno.ENETUNREACH
        assert error_of(socket.create_connection, ("192.168.9.8", 20009)) == errno.ENETUNREACH
        assert error_of(socket.socket(type=socket.SOCK_DGRAM).connect, ("192.168.9.9", 20009)) == errno.ENETUNREACH
    """)


def test_a_connection_to_a_tunnelled_peer_goes_to_the_port_that_the_agent_names_or_is_refused(check):
    check(f"""
        os.environ.update({tunnel_variable("127.200.0.1", ["127.200.0.2"])})
        obey_rules()
        server = socket.create_server(("127.200.0.2", 7000))
        assert error_of(socket.create_connection, ("127.200.0.2", 7000)) == errno.ECONNREFUSED

        def answer():
            for _ in range(2):
                caller = agent.accept()[0]
                assert caller.recv(6) == bytes([127, 200, 0, 2, 1, 2])
                caller.sendall((7000).to_bytes(2, "big"))

        agent = socket.create_server(chr(0) + "trainwire-tunnels-127.200.0.1", family=socket.AF_UNIX)
        threading.Thread(target=answer, daemon=True).start()
        for ip in ("127.200.0.2", "::ffff:127.200.0.2"):
            assert socket.create_connection((ip, 258)).getpeername()[:2] == (ip, 7000)
    """)


def test_threads_and_another_process_share_the_range_until_it_runs_out(check):
    output = check("""
        def take():
            for _ in range(5):
                held.append(bound("10.0.0.1", options=(SO_REUSEADDR, SO_REUSEPORT)))

        held, (ours, theirs) = [], socket.socketpair()
        child = os.fork()
        threads = [threading.Thread(target=take) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        [sock.listen() for sock in held]
        if not child:
            ours.close()
            theirs.send(repr(list(map(port, held))).encode())
            os._exit(len(theirs.recv(1)))
        assert sorted([*map(port, held), *eval(ours.recv(999))]) == list(RANGE)
        assert all(sock.getsockopt(SOL_SOCKET, option) for sock in held for option in (SO_REUSEADDR, SO_REUSEPORT))
        assert error_of(lambda: bound("10.0.0.1", options=(SO_REUSEADDR, SO_REUSEPORT))) == errno.EADDRINUSE
    """)
    assert "no port from 20000 to 20039 is free" in output


def test_a_job_can_follow_one_that_has_just_used_the_whole_range(check):
    check("""
        for options in [(), (SO_REUSEADDR,)] * 2 * len(RANGE):  # as NCCL and as Gloo listen
            with bound("10.0.0.1", options=options) as server:
                server.listen()
                with socket.create_connection(server.getsockname()):
                    server.accept()[0].close()
                assert port(server) in RANGE
    """)


def test_libraries_that_load_later_and_child_processes_obey_too(check):
    check("""
        from trainwire._net.ports import preload_variables
        os.environ.update(preload_variables(os.environ))
        child = "import socket; print(socket.create_server(('10.0.0.1', 0)).getsockname()[1])"
        assert int(subprocess.check_output([sys.executable, "-I", "-c", child])) in RANGE

        import ctypes, ssl
        crypto = ctypes.CDLL(ssl._ssl.__file__)
        assert port(socket.socket(fileno=crypto.BIO_get_accept_socket(b"10.0.0.1:0", 0))) in RANGE
    """)


def test_the_users_own_preloaded_library_is_still_called(check, tmp_path):
    source, theirs = write(tmp_path / "theirs.c", USERS_LIBRARY), tmp_path / "theirs.so"
    subprocess.run(["cc", "-w", "-shared", "-fPIC", "-o", theirs, source, "-ldl"], check=True)
    assert check("assert port(bound('10.0.0.1')) in RANGE", LD_PRELOAD=str(theirs)) == "theirs\n"
