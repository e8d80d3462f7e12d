"""Where a node listens, and on which network interface its ranks meet the others."""

import ipaddress
import socket
import sys
from collections.abc import Iterable

import psutil

from psenet.launcher.runtime.store import LOOPBACK


def is_loopback(host: str) -> bool:
    """A machine's own name often resolves to a loopback address there, so no name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """On all interfaces, unless `host` is loopback."""
    return socket.create_server((socket.gethostbyname(host) if is_loopback(host) else "", port), backlog=1024)


def connect(host: str, port: int, seconds: float) -> socket.socket:
    """The name is looked up each time. In a cluster it may be new, or have moved to another machine."""
    return socket.create_connection((socket.gethostbyname(host), port), seconds)


def own_address_towards(host: str, port: int) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # which only chooses a route
        return str(probe.getsockname()[0])


def interface_of(addresses: Iterable[str]) -> str | None:
    """That of the first of this machine's `addresses` which other machines can reach, or else loopback."""
    if sys.platform != "linux":
        return None
    address = next((one for one in addresses if not is_loopback(one)), LOOPBACK)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
