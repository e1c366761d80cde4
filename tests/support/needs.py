"""Things that a test may need and a machine may lack."""

import json
import os
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"

PATIENCE = 180
"""Seconds to wait for something that must happen. Only a test that fails waits that long."""

_reserved = []


def missing(reason):
    """Skip the test, except in CI, which must have everything."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(*names):
    """The path of the first of these programs that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(f"needs the program {names[0]} on PATH")


def shared_file(name):
    """A file of the reference data, which is kept beside the repository and is not part of it."""
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"needs the reference data ../shared/{name}")
    return path


def shared_json(name):
    return json.loads(shared_file(name).read_text())


def free_port():
    """A port on which nothing listens until the caller starts a server there.

    A socket stays bound to it, so that the kernel gives it to nobody else, even between a
    server's restarts. Only Linux lets a server bind beside that socket.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        _reserved.append(holder)
    else:
        holder.close()
    return port


def eventually(check, timeout=PATIENCE):
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.05)
    return result
