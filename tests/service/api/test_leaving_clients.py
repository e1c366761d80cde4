"""A client that leaves in the middle of a large reply keeps no temporary file open."""

import asyncio
import gc
import tempfile

import pytest

from rlvitals_service.api.app import create_app
from rlvitals_service.settings import Settings
from rlvitals_service.sidecar import Sidecar


async def _leave_midway(app, path, query):
    """Stop reading after two pieces of the body, and then disconnect."""
    sent, has_stalled = [], asyncio.Event()

    async def receive():
        await has_stalled.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)
        if len(sent) > 3:
            has_stalled.set()
            await asyncio.Event().wait()

    scope = {"type": "http", "method": "GET", "scheme": "http", "path": path}
    await app(scope | {"query_string": query, "headers": [(b"host", b"localhost")]}, receive, send)
    assert (sent[0]["status"], has_stalled.is_set()) == (200, True)


@pytest.mark.parametrize(
    ("path", "query"), [("/v1/series", b"run=r&metric=a"), ("/v1/export", b"run=r&format=jsonl")]
)
def test_the_file_is_closed_without_the_garbage_collector(store, monkeypatch, path, query):
    store.step(0, {"a": 1})
    store.database.close()
    piece = b" " * 2**20
    monkeypatch.setattr("rlvitals_service.api.read._series_json", lambda _: [piece] * 4)
    monkeypatch.setattr("rlvitals_service.exporters.files._record_line", lambda *_: [piece] * 4)
    sidecar = Sidecar(Settings(data_dir=store.folder))
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **given: files.append(make(**given)) or files[-1]
    )

    async def main():
        await _leave_midway(create_app(sidecar, bool), path, query)
        await asyncio.sleep(0)
        assert [file.closed for file in files] == [True]

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()
        sidecar.space.close()
        sidecar.database.close()
