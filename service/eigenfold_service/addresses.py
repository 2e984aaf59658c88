"""Listening addresses: reading them, telling loopback apart and claiming a port."""

import errno
import ipaddress
import socket
from typing import NamedTuple

from eigenfold_core.errors import InputError, ResourceError


class Address(NamedTuple):
    host: str  # numeric, so that what was checked is what gets bound
    port: int

    @classmethod
    def resolve(cls, text: str) -> "Address":
        """From HOST:PORT, or from PORT alone, which means loopback."""
        host, _, port = text.rpartition(":")
        if not (port.isdecimal() and int(port) < 1 << 16):
            raise InputError(f"{text!r} is not an address; write HOST:PORT, such as 127.0.0.1:50051")
        try:
            found = socket.getaddrinfo(host.strip("[]") or "127.0.0.1", None, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError):
            raise InputError(f"the host of {text!r} is unknown; use an address of this machine") from None
        return cls(str(min(found)[4][0]), int(port))  # IPv4 where the name has both kinds

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET


def is_loopback(address: str) -> bool:
    """Whether HOST:PORT is plainly on this machine. No name but localhost is trusted to be."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def claim(address: Address, flag: str) -> socket.socket:
    """A socket bound to `address`. It fails if anything listens there, even a server willing to share."""
    claimed = socket.socket(address.family)
    claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # a restart need not wait out TIME_WAIT
    try:
        claimed.bind(address)
    except OSError as error:
        claimed.close()
        cause = "the port is already in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise ResourceError(f"cannot listen on {address}: {cause}; choose another with {flag}") from None
    return claimed
