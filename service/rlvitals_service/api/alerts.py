"""The routes for alerts."""

import msgspec
from fastapi import APIRouter, Response

from rlvitals_service.alerts import model
from rlvitals_service.api.context import Current, OptionalName
from rlvitals_service.api.replies import reply, returns

router = APIRouter()


class AlertList(msgspec.Struct):
    alerts: list[model.Alert]


@router.get("/v1/alerts", responses=returns(AlertList))
def list_alerts(sidecar: Current, run: OptionalName = None) -> Response:
    """The alerts of one run or of all, firing and resolved, oldest first."""
    sidecar.alerter.catch_up()
    with sidecar.database.read() as tx:
        return reply(AlertList(model.load(tx, run)))
