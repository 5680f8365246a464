"""A connection between two hosts: TLS that is bound to a secret or, where there is none, plain TCP.

Python 3.10 has no pre-shared keys, and nobody vouches for the hosts. So they agree on keys first, and each then proves
the secret over that very handshake (RFC 5929's tls-unique). A relay would have two handshakes, and fit neither.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import hmac
import socket
import ssl
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from trainwire._net.probe.sockets import socket_family

ADMISSION_S = 5.0
ADMISSION_BYTES = 1 << 18
MESSAGE_BYTES = 1 << 20  # anything larger goes in pieces, or as bulk data
_PLAIN, _SECURE = b"trainwire link   2 plain\n", b"trainwire link   2 tls  \n"
_LENGTH = struct.Struct("!Q")
_CHUNK_BYTES = 1 << 18  # so that a system call carries many of TLS's 16 KiB records
_LEAST_READ_BYTES = 1 << 14
_PROOF_BYTES = 32
_SMALL_SEGMENT_BYTES = 1200
_TCP_INFO_LAST_ACK = struct.Struct("56xI")
_SUITE = "ECDHE-ECDSA-AES128-GCM-SHA256"
# Tags of ASN.1, and object identifiers from RFC 5480 and RFC 5758.
_INTEGER, _BITS, _OCTETS, _IDENTIFIER, _TIME, _SEQUENCE = 0x02, 0x03, 0x04, 0x06, 0x17, 0x30
_EC_PUBLIC_KEY = bytes.fromhex("2a8648ce3d0201")
_P256 = bytes.fromhex("2a8648ce3d030107")
_ECDSA_WITH_SHA256 = bytes.fromhex("2a8648ce3d040302")
_BASE_POINT = bytes.fromhex(  # of P-256, and so the public key for 1
    "04"
    "6b17d1f2e12c4247f8bce6e563a440f277037d812deb33a0f4a13945d898c296"
    "4fe342e2fe1a7f9b8ee7eb4a7c0f9e162bce33576b315ececbb6406837bf51f5"
)


class HandshakeError(ConnectionError):
    """The other host has another secret or release. The text ends a sentence that begins with its name."""


class GreetingError(ConnectionError):
    """Something listens there, and has not answered as trainwire does."""


def use_small_packets(sock: socket.socket) -> socket.socket:
    """So that a connection gets through a network that loses large packets. A listener passes this on."""
    with contextlib.suppress(OSError):  # macOS allows it only once connected
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SMALL_SEGMENT_BYTES)
    return sock


class Connection:
    """One thread may receive while others send. Until `admit`, all that it reads counts against one size and time.

    Its calls raise OSError.
    """

    def __init__(self, sock: socket.socket, admission_s: float = ADMISSION_S) -> None:
        self._sock = sock
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ciphertext = memoryview(b"")
        self._using_tls = threading.Lock()  # OpenSSL cannot read and write at once
        self._sending = threading.Lock()
        self._deadline: float | None = time.monotonic() + admission_s
        self._allowance = ADMISSION_BYTES
        self._has_small_packets = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= _SMALL_SEGMENT_BYTES
        sock.settimeout(admission_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def dial(
        cls,
        ip: str,
        port: int,
        secret: bytes,
        connect_s: float,
        admission_s: float = ADMISSION_S,
        prepare: Callable[[socket.socket], object] = lambda sock: None,
    ) -> Connection:
        """Returns once both ends have proved the secret."""
        with contextlib.ExitStack() as opened:
            sock = opened.enter_context(socket.socket(socket_family(ip)))
            prepare(sock)
            sock.settimeout(connect_s)
            sock.connect((ip, port))
            if sock.getsockname() == sock.getpeername():  # TCP's self-connection, on a free ephemeral port
                raise ConnectionRefusedError
            connection = cls(sock, admission_s)
            try:
                connection.greet(secret, is_listener=False)
            except HandshakeError:
                raise
            except OSError as error:
                raise GreetingError(error.strerror or str(error) or "no answer") from None
            opened.pop_all()
        return connection

    @property
    def is_admitted(self) -> bool:
        return self._deadline is None

    @property
    def addresses(self) -> tuple[tuple[str, int], tuple[str, int]]:
        """This end's, and the other's."""
        return self._sock.getsockname()[:2], self._sock.getpeername()[:2]

    def greet(self, secret: bytes, is_listener: bool) -> None:
        own = _SECURE if secret else _PLAIN
        if not is_listener:
            self._sock.sendall(own)
        theirs = self.read(len(own))
        if not theirs.startswith(b"trainwire "):
            raise ConnectionError("something other than trainwire listens there")
        if is_listener:
            self._sock.sendall(own)
        if theirs not in (_PLAIN, _SECURE):
            raise HandshakeError("has another release of trainwire than this host. Install the same on all.")
        if theirs != own and secret:
            raise HandshakeError("has no TRAINWIRE_SECRET, but this host has one. Set the same on all.")
        if theirs != own:
            raise HandshakeError("has a TRAINWIRE_SECRET, but this host has none. Set the same on all.")
        if secret:
            self._prove(secret, self._shake_hands(is_listener), is_listener)

    def admit(self, silence_s: float | None = None) -> None:
        """From now on, a call raises TimeoutError only if the other end holds it up for so long."""
        self._deadline = None
        self._sock.settimeout(silence_s)

    def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        self.write(_LENGTH.pack(len(body)) + body)

    def receive(self, kinds: Any) -> Any:
        (size,) = _LENGTH.unpack(self.read(_LENGTH.size))
        if size > (MESSAGE_BYTES if self.is_admitted else ADMISSION_BYTES):
            raise ConnectionError("its message is too long")
        try:
            return msgspec.msgpack.decode(self.read(size), type=kinds)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ConnectionError(f"its message is malformed: {error}") from None

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Bulk data, of a size that the other end knows."""
        view = memoryview(data)
        with self._sending:
            for start in range(0, len(view), _CHUNK_BYTES):
                chunk: bytes | memoryview = view[start : start + _CHUNK_BYTES]
                if self._tls:
                    with self._using_tls:
                        self._tls.write(chunk)
                        chunk = self._outgoing.read()
                self._send(chunk)

    def read_into(self, view: memoryview) -> None:
        """Fills all of it."""
        while view:
            if not self._tls:
                view = view[self._read_socket(view) :]
            elif view := self._decrypt_into(self._tls, view):
                self._take_ciphertext(len(view))

    def read(self, size: int) -> bytearray:
        self.read_into(memoryview(data := bytearray(size)))
        return data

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

    def _send(self, data: bytes | memoryview) -> None:
        """Offloading merges the small packets of one write, so all but bulk data then goes in short writes."""
        step = _SMALL_SEGMENT_BYTES // 2 if self._has_small_packets and len(data) < _CHUNK_BYTES else len(data)
        for start in range(0, len(data), step):
            self._sock.sendall(data[start : start + step])

    def _shake_hands(self, is_listener: bool) -> bytes:
        session = context(is_listener).wrap_bio(self._incoming, self._outgoing, server_side=is_listener)
        while True:
            try:
                session.do_handshake()
                break
            except ssl.SSLWantReadError:
                self._sock.sendall(self._outgoing.read())
                self._take_ciphertext(0)
        self._sock.sendall(self._outgoing.read())
        self._tls, binding = session, session.get_channel_binding("tls-unique")
        if not binding or session.session_reused:
            raise ConnectionError("its handshake cannot be bound to the secret")
        return binding

    def _prove(self, secret: bytes, binding: bytes, is_listener: bool) -> None:
        """The caller goes first, so one without the secret gets nothing to guess it from."""
        callers, listeners = (
            hmac.digest(secret, b"trainwire " + role + binding, "sha256") for role in (b"caller", b"listener")
        )
        if not is_listener:
            self.write(callers)
        is_right = hmac.compare_digest(self.read(_PROOF_BYTES), callers if is_listener else listeners)
        if is_listener:
            self.write(listeners if is_right else bytes(_PROOF_BYTES))
        if not is_right:
            raise HandshakeError("has another TRAINWIRE_SECRET than this host. Set the same on all.")

    def _decrypt_into(self, session: ssl.SSLObject, view: memoryview) -> memoryview:
        """All that has arrived. Returns the part of `view` that is still to be filled."""
        with self._using_tls, contextlib.suppress(ssl.SSLWantReadError):
            while view:
                count: int = session.read(min(len(view), _CHUNK_BYTES), view)  # type: ignore[assignment]
                if not count:
                    raise ConnectionResetError("the connection was closed")
                view = view[count:]
        return view

    def _take_ciphertext(self, wanted: int) -> None:
        """The buffer grows with the reads, so that a connection that carries little stays small."""
        if len(self._ciphertext) < (size := min(wanted + _LEAST_READ_BYTES, _CHUNK_BYTES)):
            self._ciphertext = memoryview(bytearray(size))
        count = self._read_socket(self._ciphertext)
        with self._using_tls:
            self._incoming.write(self._ciphertext[:count])

    def _read_socket(self, view: memoryview) -> int:
        if self._deadline is not None:
            if (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if self._allowance <= 0:
                raise ConnectionError("it has sent too much")
            self._sock.settimeout(left)
            view = view[: self._allowance]
        if not (count := self._sock.recv_into(view)):
            raise ConnectionResetError("the connection was closed")
        self._allowance -= count
        return count


@functools.cache
def context(is_listener: bool) -> ssl.SSLContext:
    """A key exchange and a cipher, which say nothing of who the peer is. The secret settles that afterwards.

    Anonymous suites would do, but with ECDH they offer only CBC and SHA-1, at a third of AES-GCM's speed, and some
    builds of OpenSSL have no other DH. So the listener shows a certificate that nobody checks. Its key is the number 1,
    and protects nothing: the keys that encrypt are new for each connection.
    """
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_listener else ssl.PROTOCOL_TLS_CLIENT)
    made.check_hostname, made.verify_mode = False, ssl.CERT_NONE
    made.minimum_version = made.maximum_version = ssl.TLSVersion.TLSv1_2  # Python has no channel binding for 1.3
    made.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    made.set_ciphers(_SUITE)
    if is_listener:
        with tempfile.NamedTemporaryFile("w", prefix="trainwire-") as file:  # `ssl` takes them from nowhere else
            file.write(_certificate_and_key())
            file.flush()
            made.load_cert_chain(file.name)
    return made


def check_tls() -> None:
    try:
        context(is_listener=True)
    except ssl.SSLError:
        raise ValueError(
            f"TRAINWIRE_SECRET needs TLS 1.2 with {_SUITE}, which this Python's {ssl.OPENSSL_VERSION} lacks."
        ) from None


def _certificate_and_key() -> str:
    """With no name, no signature and no time of validity."""
    zero, one, nobody, never = _der(_INTEGER, b"\0"), _der(_INTEGER, b"\1"), _sequence(), _der(_TIME, b"700101000000Z")
    curve = _sequence(_der(_IDENTIFIER, _EC_PUBLIC_KEY), _der(_IDENTIFIER, _P256))
    algorithm = _sequence(_der(_IDENTIFIER, _ECDSA_WITH_SHA256))
    public_key = _sequence(curve, _der(_BITS, b"\0" + _BASE_POINT))
    fields = _sequence(one, algorithm, nobody, _sequence(never, never), nobody, public_key)
    certificate = _sequence(fields, algorithm, _der(_BITS, b"\0"))
    key = _sequence(zero, curve, _der(_OCTETS, _sequence(one, _der(_OCTETS, (1).to_bytes(32, "big")))))
    return _pem("CERTIFICATE", certificate) + _pem("PRIVATE KEY", key)


def _sequence(*parts: bytes) -> bytes:
    return _der(_SEQUENCE, b"".join(parts))


def _der(tag: int, content: bytes) -> bytes:
    """For up to 255 bytes."""
    return bytes([tag, len(content)] if len(content) < 0x80 else [tag, 0x81, len(content)]) + content


def _pem(label: str, content: bytes) -> str:
    return f"-----BEGIN {label}-----\n{base64.encodebytes(content).decode()}-----END {label}-----\n"
