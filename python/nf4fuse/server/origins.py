"""Keeps web pages from a server that has no API key.

A browser lets any page post to an address that its user can reach, and says whose page it is in
`Origin`. A page can also have its own DNS name rebound to this machine. It then reads the replies,
and that name is in `Host`.
"""

import ipaddress
import reprlib
from urllib.parse import urlsplit

from starlette.datastructures import Headers

# Public DNS has no names under these, nor any without a dot.
_PRIVATE_DOMAINS = (".localhost", ".internal")
_KEY = "give the server an --api-key"


def why_foreign(headers: Headers, is_loopback: bool) -> str | None:
    """None unless a page from elsewhere may have sent the request.

    A server that listens beyond loopback is meant to be reached by any name, as in a container.
    """
    host = headers.get("host", "localhost")
    is_fixed = _cannot_be_rebound(_name_in(f"//{host}"))
    if is_loopback and not is_fixed:
        return (
            f"the Host {reprlib.repr(host)} is refused, as a web page could have pointed it here; "
            f"use localhost or an IP address, have your proxy send 'Host: localhost', or {_KEY}"
        )
    if (origin := headers.get("origin")) is None:
        return None
    scheme, _, address = origin.partition("://")
    is_installed = bool(address) and scheme.lower() not in ("http", "https", "file")  # an app
    if is_installed or _is_this_machine(_name_in(origin)) or (is_fixed and address == host):
        return None
    return f"requests from pages at {reprlib.repr(origin)} are refused; to allow them, {_KEY}"


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _cannot_be_rebound(name: str) -> bool:
    is_private = "." not in name or name.endswith(_PRIVATE_DOMAINS)
    return bool(name) and (is_private or _address(name) is not None)


def _is_this_machine(name: str) -> bool:
    if address := _address(name):
        return address.is_loopback
    return name.rpartition(".")[2] == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
