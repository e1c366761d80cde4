"""The FastAPI application."""

from fastapi import FastAPI

from rlvitals_service import web
from rlvitals_service.api import alerts, health, push, read, replies, whatif
from rlvitals_service.sidecar import Sidecar


def create_app(sidecar: Sidecar) -> FastAPI:
    app = FastAPI(title="rlvitals", version=health.VERSION, redoc_url=None)
    app.state.sidecar = sidecar
    app.state.registry = health.registry(sidecar)
    replies.install(app)
    for module in (push, read, alerts, whatif, health):
        app.include_router(module.router)
    web.install(app)
    return app
