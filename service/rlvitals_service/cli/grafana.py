"""`rlvitals grafana`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

import typer
from urllib3.util import Url, parse_url

from rlvitals.errors import SetupError
from rlvitals.http import is_local
from rlvitals.wire import DEFAULT_PORT

app = typer.Typer(no_args_is_help=True, help="Work with a Grafana server.")

_PACKAGE = Path(__file__).parents[1]
_FOLDER_EXISTS = "A folder of that name may exist already. Give its uid as --folder."
_CURES = {
    400: "Dashboards that it provisions from files can't be replaced this way.",
    401: "Check the token, or the user and password.",
    403: "The account needs the Editor role, or permission to edit the folder.",
    404: "Check --url, with any path that Grafana is served under.",
    409: _FOLDER_EXISTS,
    412: _FOLDER_EXISTS,
}
_NOT_GRAFANA = "That is not Grafana's answer. Check --url, and any login proxy in front of it."


@app.command()
def push(
    url: Annotated[
        str, typer.Option(envvar="GRAFANA_URL", help="Grafana. It may hold user:password@.")
    ] = "http://127.0.0.1:3000",
    token: Annotated[
        str | None, typer.Option(envvar="GRAFANA_TOKEN", help="A service account's token.")
    ] = None,
    folder: Annotated[str, typer.Option(help="The folder's uid. Made if missing.")] = "rlvitals",
    datasource: Annotated[str, typer.Option(help="Prometheus's uid in Grafana.")] = "prometheus",
    public_url: Annotated[
        str, typer.Option(envvar="RLVITALS_PUBLIC_URL", help="Where browsers find the live page.")
    ] = f"http://127.0.0.1:{DEFAULT_PORT}",
) -> None:
    """Install the dashboards, or replace those of an earlier push."""
    address, page = _address(url, "--url"), _address(public_url, "--public-url")
    if page.auth:
        raise SetupError("--public-url goes into links, so leave its password out.")
    _check_uid(folder, "--folder")
    _check_uid(datasource, "--datasource")
    dashboards = _dashboards({"datasource": datasource, "sidecar": page.url})
    grafana, shown = _connect(address, token), address._replace(auth=None).url
    try:
        _ensure_folder(grafana, folder)
        for dashboard in dashboards:
            body = {"dashboard": dashboard, "folderUid": folder, "overwrite": True}
            _check_reply(grafana.dashboard.update_dashboard(body), dashboard["uid"])
            print(f"{dashboard['title']}: {shown}/d/{dashboard['uid']}")
    except Exception as error:
        raise SetupError(f"Can't push to {shown}. {_explain(error)}") from None


def _address(text: str, flag: str) -> Url:
    """Parse an address. The error never repeats it, since it may hold a password."""
    try:
        address = parse_url(text.strip())
    except ValueError:
        address = Url()
    # An @ in the path is the end of a password that has a slash in it.
    stray = address.query or address.fragment or "@" in (address.path or "")
    if stray or address.scheme not in ("http", "https") or not address.host:
        raise SetupError(
            f"{flag} must be a whole address, starting with http:// or https://, with no query. "
            "Percent-encode any password in it."
        )
    return address._replace(path=(address.path or "").rstrip("/"), query=None, fragment=None)


def _check_uid(uid: str, flag: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", uid):
        raise SetupError(f"{flag} takes a uid, not a title: up to 40 letters, digits, - and _.")


def _dashboards(defaults: dict[str, str]) -> list[dict[str, Any]]:
    """The dashboards, with these as their variables' values."""
    # A wheel has them in the package. An editable install has only the checkout's.
    for place in (_PACKAGE, _PACKAGE.parents[1]):
        if paths := sorted(place.glob("dashboards/rlvitals-*.json")):
            break
    else:
        raise SetupError("This installation lacks the dashboards. Install rlvitals again.")
    dashboards = [json.loads(path.read_bytes()) for path in paths]
    for dashboard in dashboards:
        for variable in dashboard["templating"]["list"]:
            if value := defaults.get(variable["name"]):
                variable["current"] = {"text": value, "value": value}
                if variable["type"] == "textbox":
                    variable["query"] = value
    return dashboards


def _connect(address: Url, token: str | None) -> Any:
    try:
        from grafana_api.grafana_face import GrafanaFace  # type: ignore[import-untyped]
    except ImportError:
        raise SetupError("This needs the `grafana` extra. Run: pip install grafana-api") from None
    host, prefix = address.host or "", f"{address.path or ''}/".lstrip("/")
    auth = _credentials(address, (token or "").strip())
    grafana = GrafanaFace(auth, host, address.port, prefix, address.scheme, timeout=30)
    grafana.api.s.max_redirects = 0  # A redirect would turn a POST into a GET.
    if is_local(host):
        grafana.api.s.trust_env = False  # No proxy.
    return grafana


def _credentials(address: Url, token: str) -> str | tuple[str, str]:
    if not (token.isascii() and token.isprintable()):
        raise SetupError("The token must be one line of ASCII text.")
    if token:
        return token
    if not address.auth:
        raise SetupError(
            "Set GRAFANA_TOKEN to a service account's token, or put user:password@ in GRAFANA_URL."
        )
    # Latin-1 both ways keeps the password's bytes as they are.
    user, _, password = address.auth.partition(":")
    return unquote(user, "latin-1"), unquote(password, "latin-1")


def _ensure_folder(grafana: Any, uid: str) -> None:
    try:
        reply = grafana.folder.get_folder(uid)
    except Exception as error:
        # An account that is limited to some folders may be refused one that does not exist.
        if getattr(error, "status_code", None) not in (403, 404):
            raise
        reply = grafana.folder.create_folder(uid, uid)
    _check_reply(reply, uid)


def _check_reply(reply: Any, uid: str) -> None:
    if not isinstance(reply, dict) or reply.get("uid") != uid:
        raise ValueError(_NOT_GRAFANA)


def _explain(error: Exception) -> str:
    """Describe a failure without its own text, which may quote the credentials."""
    kind = type(error).__name__
    if status := getattr(error, "status_code", None):
        return f"It answered HTTP {status}. {_CURES.get(status, 'Its log says why.')}"
    if kind == "TooManyRedirects":
        return "It redirects. Give the address that it redirects to."
    if isinstance(error, ValueError | TypeError):
        return _NOT_GRAFANA
    return f"It can't be reached ({kind}). Check --url, and that Grafana is running."
