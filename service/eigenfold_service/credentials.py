"""Certificates, keys and bearer tokens, read and checked for the server and the client alike."""

import os
import re
import ssl
from pathlib import Path

from eigenfold_core.errors import InputError

PathLike = str | os.PathLike[str]

TOKEN_VARIABLE = "EIGENFOLD_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,1024}")


def read_file(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_authority(path: PathLike) -> bytes:
    """The PEM certificates that the other side's must be signed by."""
    certificates = read_file(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise InputError(f"{path} holds no certificate; pass a PEM file") from None
    return certificates


def read_identity(certificate: PathLike, key: PathLike) -> tuple[bytes, bytes]:
    """The key and its certificate chain. gRPC would report a bad pair only as a failed connection."""
    identity = read_file(key), read_file(certificate)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{certificate} and {key} are not a certificate and its key; pass PEM files with no passphrase"
        ) from None
    return identity


def bearer(token: str) -> str:
    """The value of the authorization header."""
    if not _TOKEN.fullmatch(token):
        raise InputError(
            "a token must be 16 to 1024 ASCII characters with no spaces; make one with `openssl rand -hex 32`"
        )
    return f"Bearer {token}"
