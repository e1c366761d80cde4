import asyncio
from types import SimpleNamespace

import pytest
from fastapi import Request

from rlvitals_service.api.priority import Priority, wait_turn
from rlvitals_service.errors import UnavailableError


def test_a_request_holds_back_background_work_only_until_its_reply_begins_or_it_fails():
    sidecar, seen = SimpleNamespace(waiting_reads=set()), []

    async def app(scope, _receive, send):
        seen.append(len(sidecar.waiting_reads))
        if scope["fails"]:
            raise OSError
        await send({"type": "http.response.start"})
        seen.append(len(sidecar.waiting_reads))

    asyncio.run(Priority(app, sidecar)({"fails": False}, None, asyncio.Queue().put))
    with pytest.raises(OSError):
        asyncio.run(Priority(app, sidecar)({"fails": True}, None, None))
    assert (seen, sidecar.waiting_reads) == ([1, 0, 1], set())


def test_long_reads_take_turns_and_hold_up_no_other_kind():
    """The third long read's client leaves while it waits."""
    started = []

    async def app(scope, receive, send):
        await wait_turn(Request(scope, receive), scope["kind"])
        started.append(scope["name"])
        await scope["may_reply"].wait()
        await send({"type": "http.response.start"})
        await asyncio.Event().wait()  # A slow client.

    async def settle():
        for _ in range(20):
            await asyncio.sleep(0)

    async def main():
        priority = Priority(app, SimpleNamespace(waiting_reads=set()))
        may_reply, requests = asyncio.Event(), {}
        kinds = dict.fromkeys(["a", "b", "left", "c"], "long") | {"d": "short", "e": "scrape"}
        for name, kind in kinds.items():
            messages = asyncio.Queue()
            messages.put_nowait({"type": "http.disconnect" if name == "left" else "http.request"})
            scope = {"type": "http", "name": name, "kind": kind, "may_reply": may_reply}
            requests[name] = asyncio.create_task(priority(scope, messages.get, asyncio.Queue().put))
        await settle()
        assert started == ["a", "b", "d", "e"]
        may_reply.set()
        await settle()
        assert started == ["a", "b", "d", "e", "c"]
        assert isinstance(requests["left"].exception(), UnavailableError)

    asyncio.run(main())
