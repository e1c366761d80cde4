"""`rlvitals whatif`."""

import math
from typing import Annotated, Any

import typer

from rlvitals.client.connection import SidecarConnection
from rlvitals.text import plain
from rlvitals_service.cli.options import (
    AsJson,
    FirstStep,
    LastStep,
    RoleName,
    Token,
    Url,
    print_json,
)


def _band_in_force(answer: dict[str, Any]) -> str | None:
    """A ratio's bounds, if no one threshold stands for them."""
    lower, upper = answer.get("lower"), answer.get("upper")
    if answer["current"] is not None or not (lower or upper):
        return None
    return f"{lower or 0:.6g} to {upper or math.inf:.6g}"


def whatif(
    run: str,
    threshold: Annotated[float | None, typer.Option(help="The threshold to try.")] = None,
    rate: Annotated[
        float | None, typer.Option(help="Find the threshold that rejects this share, such as 0.02.")
    ] = None,
    of: Annotated[str, typer.Option(help="What --rate is of: tokens or sequences.")] = "tokens",
    criterion: Annotated[str | None, typer.Option(help="Needed if the run has several.")] = None,
    role: RoleName = "trainer",
    first: FirstStep = None,
    last: LastStep = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Show what another rejection threshold would have done to a stored run."""
    query = {"criterion": criterion, "threshold": threshold, "rate": rate, "of": of}
    steps = {"run": run, "role": role, "from": first, "to": last}
    answer = SidecarConnection(url, token).get("/v1/whatif", **steps, **query)
    if as_json:
        return print_json(answer)
    band = _band_in_force(answer)
    if (found := answer["threshold"]) is None:
        if rate is None and band:
            return print(f"The band in force, {band}, is not 1/t to t. Give --threshold or --rate.")
        if rate is None:
            return print("No single threshold was in force. Give --threshold or --rate.")
        return print("No threshold rejects so little: non-finite tokens alone are more.")
    # The sidecar keeps histograms, so each answer is an estimate between two exact bounds.
    notes = [] if answer["current"] is None else [f"now {answer['current']:.6g}"]
    if band:
        notes = [f"now {band}"]
    if rate is not None:
        notes.insert(0, f"between {found['low']:.6g} and {found['high']:.6g}")
    remarks = f" ({'; '.join(notes)})" if notes else ""
    print(f"{plain(answer['criterion'])} at {found['estimate']:.6g}{remarks} would have rejected:")
    for unit in ("tokens", "sequences"):
        share = answer[unit]
        print(f"  {share['estimate']:7.2%} of {unit} ({share['low']:.2%} to {share['high']:.2%})")
    return None
