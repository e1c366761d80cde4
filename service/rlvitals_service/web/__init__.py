"""The live page: static files, and Plotly from its own wheel, so that it works offline."""

import base64
import hashlib
import json
import os
import re
from html import escape
from importlib.util import find_spec
from pathlib import Path
from string import Template

from fastapi import FastAPI, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from rlvitals_service.alerts.wording import AT_END_OF_FILE, ENDINGS

_STATIC = Path(__file__).parent / "static"
_PLOTLY = "plotly.min.js"
# A browser keeps the files but asks whether they changed, so an upgrade never mixes versions.
_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}


class _PageFiles(StaticFiles):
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


def _html() -> str:
    """Fill in index.html."""
    # Without these links a browser would discover the modules one level of imports at a time.
    modules = sorted(path.relative_to(_STATIC).as_posix() for path in _STATIC.rglob("*.js"))
    links = "".join(f'<link rel="modulepreload" href="static/{name}" />' for name in modules)
    page = Template((_STATIC / "index.html").read_text(encoding="utf-8"))
    endings = json.dumps(ENDINGS | {"imported": AT_END_OF_FILE})
    return page.substitute(module_links=links, endings=escape(endings))


def install(app: FastAPI) -> None:
    html = _html()
    headers = _HEADERS | {"Content-Security-Policy": _content_security_policy(html)}

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers=headers)

    app.mount("/static", GZipMiddleware(_PageFiles(directory=_STATIC), compresslevel=4))
