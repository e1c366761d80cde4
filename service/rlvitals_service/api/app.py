"""The FastAPI application."""

from collections.abc import Callable

from fastapi import FastAPI

from rlvitals_service import web
from rlvitals_service.api import access, alerts, events, health, manage, push, read, replies, whatif
from rlvitals_service.sidecar import Sidecar


def create_app(sidecar: Sidecar, is_stopping: Callable[[], bool]) -> FastAPI:
    """Event streams end when `is_stopping`, because the server waits for open replies."""
    app = FastAPI(title="rlvitals", version=health.VERSION, redoc_url=None)
    app.state.sidecar = sidecar
    app.state.is_stopping = is_stopping
    app.state.registry = health.registry(sidecar)
    app.state.intake = push.Intake(sidecar)
    app.add_middleware(access.Guard, settings=sidecar.settings)
    replies.install(app)
    for module in (push, read, alerts, whatif, events, manage, health):
        app.include_router(module.router)
    web.install(app)
    return app
