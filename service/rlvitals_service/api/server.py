"""Running the application under uvicorn until a signal stops it."""

import gc
import ipaddress
import logging
import signal
import socket
import ssl
import sys
from contextlib import suppress

import uvicorn

from rlvitals.errors import SetupError
from rlvitals_service.api.app import create_app
from rlvitals_service.settings import Settings
from rlvitals_service.sidecar import Sidecar

_DRAIN_SECONDS = 5

logger = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    # The database driver releases the GIL at every row. While another thread is computing, it
    # would by default wait 5 ms to get it back each time, so a commit could take seconds.
    sys.setswitchinterval(0.0005)
    _check_access(settings)
    _raise_file_limit()
    with _listen(settings) as listener, Sidecar(settings) as sidecar:
        server: uvicorn.Server = uvicorn.Server(
            uvicorn.Config(
                create_app(sidecar, lambda: server.should_exit),
                http="httptools",
                ws="none",
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=settings.tls_key,
                log_config=None,
                access_log=False,
                lifespan="off",
                proxy_headers=False,
                server_header=False,
                backlog=4096,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
        )
        # uvicorn raises a signal again once it has drained. Take it, so that the workers finish.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        where = sidecar.database.engine.url.set(query={})
        address = settings.address(settings.host, listener.getsockname()[1])
        logger.info("Serving %s from %s", address, where)
        # Start-up's objects live for good, and a push makes thousands that form no cycles. So keep
        # the garbage collector off the former, and run it less often.
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)
        server.run([listener])


def _check_access(settings: Settings) -> None:
    """Refuse to start if the sidecar would be open to a network, or can't use its certificate."""
    if not (settings.has_token or settings.no_auth or _is_loopback(settings.host)):
        raise SetupError(
            f"Other machines can reach {settings.host}, so it needs a token. Set RLVITALS_TOKEN, "
            "or pass --no-auth if everyone on that network may push, read and delete."
        )
    if settings.tls_cert or settings.tls_key:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert or "", settings.tls_key, password="")
        except OSError as error:
            raise SetupError(
                f"Can't load the TLS certificate and key ({error}). "
                "Give --tls-cert and --tls-key as PEM files, without a passphrase."
            ) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _raise_file_limit() -> None:
    """Each rank keeps a connection open, and the usual soft limit is 1,024 files."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2**17 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise SetupError(
            f"Can't listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
