"""The routes for alerts."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Body, Path, Query, Response

from rlvitals import wire
from rlvitals_service.alerts import backtest, imported, model, window
from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.api.context import NAME, Current, OptionalNames, streams_of
from rlvitals_service.api.priority import turn
from rlvitals_service.api.replies import RequestError, reply, returns
from rlvitals_service.notify import sample
from rlvitals_service.overview.story.compose import story_of
from rlvitals_service.overview.story.model import Story
from rlvitals_service.sidecar import Sidecar

_CATCH_UP_SECONDS = 2.0
_DAY = 86_400

router = APIRouter()

AlertId = Annotated[int, Path(ge=0, le=wire.MAX_INTEGER)]


class AlertList(msgspec.Struct):
    alerts: list[window.WindowedAlert]


@router.get("/v1/alerts", responses=returns(AlertList))
def list_alerts(sidecar: Current, run: OptionalNames = None) -> Response:
    """The alerts of some runs or of all, firing and resolved, oldest first."""
    sidecar.alerter.catch_up(_CATCH_UP_SECONDS)
    with sidecar.database.read() as tx:
        if run:
            alerts = [each for name in set(run) for each in imported.load_marked(tx, name)]
            alerts.sort(key=lambda alert: alert.id)
        else:
            alerts = imported.load_marked(tx)
        return reply(AlertList(window.with_windows(tx, alerts)))


@router.get("/v1/alerts/{alert_id}/story", responses=returns(Story))
def read_story(sidecar: Current, alert_id: AlertId) -> Response:
    """An alert's whole incident as a story, in parts and as `markdown`."""
    sidecar.alerter.catch_up(_CATCH_UP_SECONDS)
    with sidecar.database.read() as tx:
        story = story_of(tx, alert_id, sidecar.settings.link_base)
    if story is None:
        raise _no_such_alert()
    return reply(story)


@router.post("/v1/alerts/{alert_id}/acknowledge", responses=returns(window.WindowedAlert))
def acknowledge(sidecar: Current, alert_id: AlertId) -> Response:
    """Mark an alert as seen, until it turns critical, gets much worse or has a new suspect."""
    return _reply_or_404(sidecar, sidecar.alerter.acknowledge(alert_id))


@router.delete("/v1/alerts/{alert_id}/acknowledge", responses=returns(window.WindowedAlert))
def withdraw_acknowledgement(sidecar: Current, alert_id: AlertId) -> Response:
    """Undo an acknowledgement."""
    return _reply_or_404(sidecar, sidecar.alerter.acknowledge(alert_id, acknowledged=False))


@router.post("/v1/alerts/{alert_id}/mute", responses=returns(window.WindowedAlert))
def mute(
    sidecar: Current,
    alert_id: AlertId,
    seconds: Annotated[float, Query(ge=0, le=3650 * _DAY)] = _DAY,
) -> Response:
    """Keep an alert's rule from notifying on its run. It still fires. Zero seconds unmutes."""
    return _reply_or_404(sidecar, sidecar.alerter.mute(alert_id, seconds))


@router.post("/v1/alerts/test", responses=returns(sample.Outcomes))
def send_sample(sidecar: Current) -> Response:
    """Send a sample alert to each receiver. A receiver that accepted it has a null `error`."""
    return reply(sample.send(sidecar.receivers))


@router.post("/v1/backtest", responses=returns(backtest.Backtest), dependencies=[turn("long")])
def run_backtest(
    sidecar: Current,
    run: Annotated[str, Body(**NAME)],
    alerts: Annotated[AlertConfig | None, Body()] = None,
) -> Response:
    """Run the rules, or those of another `alerts` table, over a stored run. Nobody is notified."""
    with sidecar.database.read() as tx:
        streams_of(tx, run)
        return reply(backtest.replay(tx, run, alerts or sidecar.settings.alerts))


def _reply_or_404(sidecar: Sidecar, alert: model.Alert | None) -> Response:
    if alert is None:
        raise _no_such_alert()
    with sidecar.database.read() as tx:
        return reply(window.with_window(tx, alert))


def _no_such_alert() -> RequestError:
    cure = "`rlvitals alerts` and /v1/alerts list them."
    return RequestError(404, "alert_id", f"there is no such alert. {cure}")
