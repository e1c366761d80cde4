"""The live page: static files, and Plotly from its own wheel, so that it works offline."""

import base64
import hashlib
import json
import mimetypes
import os
import re
from collections.abc import Iterable
from html import escape
from importlib.util import find_spec
from pathlib import Path
from string import Template

from fastapi import FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from rlvitals_service.alerts.wording import AT_END_OF_FILE, ENDINGS

_STATIC = Path(__file__).parent / "static"
_PLOTLY = "plotly.min.js"
_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
_VERSIONED_HEADERS = _HEADERS | {"Cache-Control": "max-age=31536000, immutable"}


class _PageFiles(StaticFiles):
    """Plotly, and the page's files at plain addresses. A browser asks whether they changed."""

    def lookup_path(self, path: str) -> tuple[str, os.stat_result | None]:
        if path != _PLOTLY:
            return super().lookup_path(path)
        spec = find_spec("plotly")  # Importing it would cost time and memory for one file.
        assert spec and spec.origin
        script = Path(spec.origin).parent / "package_data" / _PLOTLY
        return str(script), script.stat()

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


def _content_security_policy(html: str) -> str:
    """Allow only this host, and the page's own inline script. Plotly writes styles inline."""
    (script,) = re.findall(r"<script>(.*?)</script>", html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; connect-src 'self'; "
        "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    )


def _html(folder: str, names: Iterable[str]) -> str:
    """Fill in index.html, for files with these names that are served from this folder."""
    # Without these links a browser would discover the modules one level of imports at a time.
    modules = (name for name in names if name.endswith(".js"))
    links = "".join(f'<link rel="modulepreload" href="{folder}/{name}" />' for name in modules)
    page = Template((_STATIC / "index.html").read_text(encoding="utf-8"))
    endings = json.dumps(ENDINGS | {"imported": AT_END_OF_FILE})
    return page.substitute(folder=folder, module_links=links, endings=escape(endings))


def install(app: FastAPI) -> None:
    # The page has dozens of small files, so they are served from memory. Their folder is named
    # after their contents: a browser never asks twice, and an upgrade never mixes versions.
    paths = sorted(path for path in _STATIC.rglob("*") if path.is_file())
    files = {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in paths}
    folder = f"static/{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}"
    html = _html(folder, files)
    headers = _HEADERS | {"Content-Security-Policy": _content_security_policy(html)}

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers=headers)

    async def versioned_file(request: Request) -> Response:
        if (name := request.path_params["name"]) not in files:
            return Response(status_code=404)
        media_type = mimetypes.guess_type(name)[0]
        return Response(files[name], headers=_VERSIONED_HEADERS, media_type=media_type)

    app.add_route(f"/{folder}/{{name:path}}", versioned_file, include_in_schema=False)
    app.mount("/static", GZipMiddleware(_PageFiles(directory=_STATIC), compresslevel=4))
