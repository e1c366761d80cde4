"""The FastAPI application."""

from collections.abc import Callable

from fastapi import FastAPI
from starlette.types import ASGIApp

from rlvitals_service import web
from rlvitals_service.api import (
    access,
    alerts,
    compare,
    diagnosis,
    events,
    health,
    manage,
    push,
    read,
    replies,
    rollouts,
    runs,
    sign_in,
    time,
    upload,
    whatif,
)
from rlvitals_service.api.priority import Priority
from rlvitals_service.sidecar import Sidecar


def create_app(sidecar: Sidecar, is_stopping: Callable[[], bool]) -> ASGIApp:
    """Event streams end when `is_stopping`, because the server waits for open replies."""
    app = FastAPI(title="rlvitals", version=health.VERSION, redoc_url=None)
    app.state.sidecar = sidecar
    app.state.is_stopping = is_stopping
    app.state.registry = health.registry(sidecar)
    replies.install(
        app, {push.PATH: {"post": push.OPERATION}, upload.PATH: {"post": upload.OPERATION}}
    )
    for module in (
        runs,
        read,
        rollouts,
        compare,
        diagnosis,
        alerts,
        whatif,
        time,
        events,
        manage,
        health,
    ):
        app.include_router(module.router)
    app.include_router(sign_in.router)
    web.install(app)
    # A request passes through these from the outside in.
    inner = upload.UploadEndpoint(Priority(app, sidecar), sidecar)
    return access.AccessControl(push.PushEndpoint(inner, sidecar), sidecar.settings)
