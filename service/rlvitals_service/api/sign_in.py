"""What a browser's user sees of tokens: the access in use, a way to change it, and a refusal."""

from html import escape

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from rlvitals_service.api.replies import CHALLENGE, reply, returns

PATH = "/sign-in"

_REFUSAL = """<!doctype html>
<html lang="en">
<meta charset="utf-8" />
<meta name="viewport" content="width=device-width, initial-scale=1" />
<meta name="color-scheme" content="light dark" />
<title>{heading} · rlvitals</title>
<body style="max-width: 34rem; margin: 15vh auto; padding: 20px; font: 15px/1.5 system-ui">
<h1 style="font-size: 20px">{heading}</h1>
<p>Give the sidecar's {needed} token as the password, with any user name.</p>
<p><a href="">Try again</a>{way_back}</p>
</body>
</html>"""

router = APIRouter()


class Access(msgspec.Struct):
    """`rights` has `push`, `read` and `admin`, or those of them that the request's token grants."""

    rights: list[str]
    needs_token: bool


@router.get("/v1/access", responses=returns(Access))
async def access(request: Request) -> Response:
    """What this request's token allows. It answers at once, without reading the database."""
    return reply(Access(sorted(request.state.rights), request.state.needs_token))


@router.get(PATH, include_in_schema=False)
async def sign_in(request: Request) -> Response:
    """Only the admin token gets this far, so the browser has asked for it. Return to the view."""
    return RedirectResponse(f"./?{request.url.query}", 303)


def refusal_page(fault: str, needed: str, path: str, query: str) -> Response:
    """A browser asks for the token, and shows this page if its user gives up."""
    way_back = f' or <a href="./?{escape(query)}">go back</a>' if path == PATH else ""
    html = _REFUSAL.format(heading=fault.capitalize(), needed=needed, way_back=way_back)
    return HTMLResponse(html, 401, CHALLENGE)
