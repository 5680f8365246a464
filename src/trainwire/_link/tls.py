"""The TLS settings of a connection: a key exchange and a cipher, which say nothing of who the peer is.

`Connection` settles that afterwards, with the secret. Anonymous suites would do, but with ECDH they offer only CBC and
SHA-1, at a third of AES-GCM's speed, and some builds of OpenSSL have no other DH. So the listener shows a certificate
that nobody checks. Its key is the number 1, and protects nothing: the keys that encrypt are new for each connection.
"""

from __future__ import annotations

import base64
import functools
import ssl
import tempfile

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


@functools.cache
def context(is_listener: bool) -> ssl.SSLContext:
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
