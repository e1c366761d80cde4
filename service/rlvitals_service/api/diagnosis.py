"""The route that diagnoses stored rollouts."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from rlvitals.diagnosis import Diagnosis, diagnose
from rlvitals.diagnosis.settings import with_settings
from rlvitals_service.api.context import Current
from rlvitals_service.api.priority import turn
from rlvitals_service.api.replies import reply, returns
from rlvitals_service.api.rollouts import SelectedRollouts
from rlvitals_service.store.attachments import reading

_LATEST_STEPS = 4

router = APIRouter()


@router.get("/v1/diagnosis", responses=returns(Diagnosis), dependencies=[turn("diagnosis")])
def read_diagnosis(sidecar: Current, selected: SelectedRollouts, request: Request) -> Response:
    """Why the trainer and the sampler disagree, by default in the current launch's latest steps.

    The reply also has `role`, `first_step`, `last_step`, `responses` and `report`. Without any
    rollouts, `cause` is null and `hint` says why.
    """
    with sidecar.database.read() as tx:
        stream = selected.stream(tx)
        window = selected.steps.of(stream.id if stream else 0)
        if not {"from", "to"} & set(request.query_params):
            latest = reading.latest_window(tx, window.stream, _LATEST_STEPS, window.attempt)
            window = latest or window
        in_slices = selected.in_slices(reading.listed(tx, window))
        found = reading.first_tokens(each for each in in_slices if "random" in each.header.reasons)
        responses = [reading.load_without_text(tx, each) for each in found]
        configs = reading.configs_of(tx, found)
        roles = [each.role for each in reading.roles(tx, selected.run)]
    role = stream.role if stream else selected.role
    answer: dict[str, Any] = {"cause": None, "findings": []}
    if responses:
        diagnosis = with_settings(diagnose(responses), configs)
        answer = msgspec.to_builtins(diagnosis) | {
            "cause": diagnosis.cause,
            "report": str(diagnosis),
        }
    else:
        answer["hint"] = answer["report"] = _why_none(role, roles)
    steps = [each.sample.step for each in found]
    return reply(
        answer
        | {
            "role": role,
            "first_step": min(steps, default=None),
            "last_step": max(steps, default=None),
            "responses": len(responses),
        }
    )


def _why_none(role: str | None, roles: list[str]) -> str:
    if not roles:
        return "This run has no rollouts. Send some with `reporter.log(step, rv.Rollouts(...))`."
    if role not in roles:
        return f"This role has no rollouts. Those that have are: {', '.join(roles)}."
    return "These steps and slices have no rollouts that were chosen at random. Ask for more steps."
