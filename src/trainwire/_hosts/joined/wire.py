"""A connection between two joined hosts: TLS that is bound to the secret or, where there is none, plain TCP.

Python 3.10 has no pre-shared keys, and the hosts have no certificates. So they agree on keys anonymously, and each then
proves the secret over that very handshake (RFC 5929's tls-unique). A relay would have two handshakes, and fit neither.
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import socket
import ssl
import struct
import sys
import threading
import time
from typing import Any

import msgspec

ADMISSION_S = 5.0
ADMISSION_BYTES = 1 << 16
_PLAIN, _SECURE = b"trainwire joined 1 plain\n", b"trainwire joined 1 tls  \n"
_LENGTH = struct.Struct("!Q")
_CHUNK_BYTES = 1 << 18
_PROOF_BYTES = 32
_TCP_INFO_LAST_ACK = struct.Struct("56xI")


class SecretError(Exception):
    """The text ends a sentence that begins with the other host's name."""


class Wire:
    """One thread may receive while others send. Until `admit`, all that it reads counts against one size and time."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._using_tls = threading.Lock()  # OpenSSL cannot read and write at once
        self._sending = threading.Lock()
        self._deadline: float | None = time.monotonic() + ADMISSION_S
        self._allowance = ADMISSION_BYTES
        sock.settimeout(ADMISSION_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def greet(self, secret: bytes, is_leader: bool) -> None:
        """Raises SecretError, or OSError."""
        own = _SECURE if secret else _PLAIN
        if not is_leader:
            self._sock.sendall(own)
        theirs = self._read(len(own))
        if theirs not in (_PLAIN, _SECURE):
            raise ConnectionError("something other than `trainwire run` listens there")
        if is_leader:
            self._sock.sendall(own)
        if theirs != own and secret:
            raise SecretError("has no TRAINWIRE_SECRET, but this host has one. Set the same on all.")
        if theirs != own:
            raise SecretError("has a TRAINWIRE_SECRET, but this host has none. Set the same on all.")
        if secret:
            self._prove(secret, self._shake_hands(is_leader), is_leader)

    def admit(self, silence_s: float | None = None) -> None:
        """From now on, `receive` raises TimeoutError only after so long without a byte."""
        self._deadline = None
        self._sock.settimeout(silence_s)

    def send(self, message: msgspec.Struct) -> None:
        body = msgspec.msgpack.encode(message)
        self._write(_LENGTH.pack(len(body)) + body)

    def receive(self, kinds: Any) -> Any:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if self._deadline is not None and size > ADMISSION_BYTES:
            raise ConnectionError("its message is too long")
        try:
            return msgspec.msgpack.decode(self._read(size), type=kinds)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ConnectionError(f"its message is malformed: {error}") from None

    def is_acknowledged(self, seconds: float) -> bool:
        """Whether the other kernel has answered lately, as it does even while every process there is starved."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_LAST_ACK.size)
                return bool(_TCP_INFO_LAST_ACK.unpack(info)[0] < 1000 * seconds)
        return False

    def cut(self) -> None:
        """Wakes every thread that waits on it."""
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        with self._sending:
            self._sock.close()

    def _shake_hands(self, is_leader: bool) -> bytes:
        tls = _context(is_leader).wrap_bio(self._incoming, self._outgoing, server_side=is_leader)
        while True:
            try:
                tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                self._sock.sendall(self._outgoing.read())
                self._incoming.write(self._read_socket(_CHUNK_BYTES))
        self._sock.sendall(self._outgoing.read())
        self._tls, binding = tls, tls.get_channel_binding("tls-unique")
        if not binding or tls.session_reused:
            raise ConnectionError("its handshake cannot be bound to the secret")
        return binding

    def _prove(self, secret: bytes, binding: bytes, is_leader: bool) -> None:
        """The member goes first, so a caller without the secret gets nothing to guess it from."""
        members, leaders = (
            hmac.digest(secret, b"trainwire " + role + binding, "sha256") for role in (b"member", b"leader")
        )
        if not is_leader:
            self._write(members)
        is_right = hmac.compare_digest(self._read(_PROOF_BYTES), members if is_leader else leaders)
        if is_leader:
            self._write(leaders if is_right else bytes(_PROOF_BYTES))
        if not is_right:
            raise SecretError("has another TRAINWIRE_SECRET than this host. Set the same on all.")

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        with self._sending:
            for start in range(0, len(view), _CHUNK_BYTES):
                chunk: bytes | memoryview = view[start : start + _CHUNK_BYTES]
                if self._tls:
                    with self._using_tls:
                        self._tls.write(chunk)
                        chunk = self._outgoing.read()
                self._sock.sendall(chunk)

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += self._read_some(min(size - len(data), _CHUNK_BYTES))
        return bytes(data)

    def _read_some(self, most: int) -> bytes:
        if not self._tls:
            return self._read_socket(most)
        while True:
            with self._using_tls, contextlib.suppress(ssl.SSLWantReadError):
                if not (data := self._tls.read(most)):
                    raise ConnectionResetError("the connection was closed")
                return data
            received = self._read_socket(_CHUNK_BYTES)
            with self._using_tls:
                self._incoming.write(received)

    def _read_socket(self, most: int) -> bytes:
        if self._deadline is not None:
            if (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if self._allowance <= 0:
                raise ConnectionError("it has sent too much")
            self._sock.settimeout(left)
            most = min(most, self._allowance)
        if not (data := self._sock.recv(most)):
            raise ConnectionResetError("the connection was closed")
        self._allowance -= len(data)
        return data


def check_tls() -> None:
    try:
        _context(True)
    except ssl.SSLError:
        raise ValueError(
            f"TRAINWIRE_SECRET needs TLS with anonymous ECDH, which this Python's {ssl.OPENSSL_VERSION} lacks."
        ) from None


@functools.cache
def _context(is_leader: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_leader else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2  # 1.3 has no anonymous suites
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    context.set_ciphers("AECDH-AES256-SHA:@SECLEVEL=0")  # any higher level forbids all anonymous suites
    return context
