"""Running the application under uvicorn until a signal stops it."""

import logging
import signal
import socket
import sys

import uvicorn

from rlvitals_service.api.app import create_app
from rlvitals_service.errors import SetupError
from rlvitals_service.settings import Settings
from rlvitals_service.sidecar import Sidecar

_DRAIN_SECONDS = 5

logger = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    # The database driver gives up the interpreter at every row, and would wait 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    with _listen(settings) as listener, Sidecar(settings) as sidecar:
        server: uvicorn.Server = uvicorn.Server(
            uvicorn.Config(
                create_app(sidecar, lambda: server.should_exit),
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
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        where = sidecar.database.engine.url.set(query={})
        logger.info("Serving http://%s:%d from %s", host, listener.getsockname()[1], where)
        server.run([listener])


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
