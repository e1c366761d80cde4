"""A small HTTP load generator for loopback, the same for every server that is measured."""

import asyncio
import random
import time

import uvloop

from rlvitals import catalog

METRICS = [name for name, metric in catalog.METRICS.items() if not metric.source][:18]
METRICS += ["seconds/generate", "seconds/update"]
CONFIG = {f"section{i}": {f"setting{j}": j / 7 for j in range(20)} for i in range(15)}
_rng = random.Random(0)


def values():
    """Twenty steady metrics, most of which have an alert rule to run. Two are phase times."""
    return {name: 4 + _rng.random() for name in METRICS}


def request(path, body, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: 127.0.0.1", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


class Connection:
    @classmethod
    async def open(cls, port):
        self = cls()
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port)
        return self

    async def send(self, data):
        """Return whether the request was accepted."""
        self.writer.write(data)
        head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        length = head.partition(b"content-length:")[2].partition(b"\r")[0]
        await self.reader.readexactly(int(length or 0))
        return head[9:10] == b"2"


def flood(port, requests, seconds):
    """Send each connection's requests in turn. Return those accepted, and the time taken."""

    async def connection(own, deadline):
        link, accepted = await Connection.open(port), 0
        for data in own:
            accepted += await link.send(data)
            if time.perf_counter() > deadline:
                break
        link.writer.close()
        return accepted

    async def every():
        began = time.perf_counter()
        counts = await asyncio.gather(*(connection(own, began + seconds) for own in requests))
        return sum(counts), time.perf_counter() - began

    return uvloop.run(every())
