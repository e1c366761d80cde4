"""Linux namespaces that keep Ray off the network, and that end all of its processes at once.

Ray queries cloud metadata addresses, even with its usage statistics and its dashboard off.
"""

import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import missing, program

OWN_PROCESSES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
"""Runs a command so that every process it starts ends with it."""

LOOPBACK_ONLY = [
    *OWN_PROCESSES,
    *("--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && mount --bind "$0" /etc/nsswitch.conf && exec "$@"'),
    str(Path(__file__).with_name("nsswitch.conf")),
]
"""The same, in a new network that has nothing but loopback, and no name server."""


def skip_unless_supported():
    program("unshare")
    program("ip")
    trial = subprocess.run([*LOOPBACK_ONLY, *OWN_PROCESSES, "true"], capture_output=True, text=True)
    if trial.returncode:
        missing(f"Ray runs only in its own network namespace, which failed: {trial.stderr.strip()}")


def require_loopback_only(outer_network):
    """Exit unless this process has left `outer_network` for one with nothing but loopback."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if current_network() == outer_network or interfaces != ["lo"]:
        raise SystemExit("Ray must run in its own network namespace, with nothing but loopback.")


def current_network():
    return str(Path("/proc/self/ns/net").readlink())


def packets_without_route():
    """The kernel's count of the attempts, in this network, to reach an IPv4 address outside."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


@contextmanager
def running(command, log, **options):
    """A process that is killed at the end of the block, if it has not ended by then."""
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()
