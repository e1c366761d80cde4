"""One way to open an HTTP connection, and one way to back off after a failure."""

import contextlib
import ipaddress
import socket
import urllib.request
from urllib.parse import unquote

import urllib3
from urllib3.util import Url, parse_url

_MAX_RETRY_AFTER_SECONDS = 300.0


class Backoff:
    """Exponential back-off: each failure in a row doubles the delay, up to `longest` seconds."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._delay = 0.0

    def next_delay(self) -> float:
        """Count one more failure, and return how many seconds to wait before the next try."""
        self._delay = min(self._longest, 2 * self._delay or self._first)
        return self._delay

    def reset(self) -> None:
        """Call this after a success."""
        self._delay = 0.0


def connect(address: Url) -> urllib3.PoolManager:
    """Make a connection pool for `address`, through the environment's proxy unless it is local."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(address.scheme or "")
    if (
        not proxy
        or is_local(address.host or "")
        or urllib.request.proxy_bypass(address.netloc or "")
        or in_ranges(address.host or "", proxies.get("no", ""))
    ):
        return urllib3.PoolManager()
    try:
        proxy_url = parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=proxy_url.auth and unquote(proxy_url.auth))
        return urllib3.ProxyManager(proxy_url._replace(auth=None).url, proxy_headers=headers)
    except ValueError:
        raise ValueError(
            f"{address.scheme}_proxy is not the address of an HTTP proxy. "
            f"Correct it, or add {address.host} to no_proxy."
        ) from None


def in_ranges(host: str, no_proxy: str) -> bool:
    """Whether `host` is an IP address in one of no_proxy's CIDR ranges, which urllib ignores."""
    for entry in no_proxy.replace(",", " ").split():
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host.strip("[]")) in ipaddress.ip_network(entry, strict=False):
                return True
    return False


def is_local(host: str) -> bool:
    """Whether `host` is this machine, judged without a DNS lookup."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        name = host.rstrip(".")
        return name.rpartition(".")[2] == "localhost" or name == socket.gethostname().lower()
    return address.is_loopback or address.is_unspecified


def retry_after_seconds(response: urllib3.BaseHTTPResponse) -> float:
    """The delay that the Retry-After header asks for, capped. Zero if it is absent or invalid."""
    try:
        return min(urllib3.Retry().get_retry_after(response) or 0.0, _MAX_RETRY_AFTER_SECONDS)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0.0
