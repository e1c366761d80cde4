import asyncio
from types import SimpleNamespace

import pytest

from rlvitals_service.api.priority import Priority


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
