"""Watch ms-swift's GRPO. `rlvitals.attach` takes its trainer, and `watch` serves its command."""

from collections.abc import Iterable

from rlvitals.integrations.patching import HookWarnings, PatchedCall, Patcher, must_succeed
from rlvitals.integrations.swift.grpo import SWIFT
from rlvitals.integrations.trl import attach
from rlvitals.reporting.identity import setting

__all__ = ["watch"]


def watch(
    run: str | None = None,
    url: str | None = None,
    *,
    on_alert: str | None = None,
    text: bool | None = None,
    slices: str | Iterable[str] = (),
    tags: Iterable[str] = (),
) -> None:
    """Attach to the trainer that `swift rlhf` makes. Call it in a file of `--external_plugins`.

    Args:
        run: The run's name. By default `RLVITALS_RUN`. The other arguments are those of `attach`.
    """

    def attach_first(call: PatchedCall) -> None:
        # ms-swift also loads plugins in rollout servers, which need no name and never get here.
        with must_succeed():
            if not (name := run or setting("RUN")):
                raise ValueError(
                    'rlvitals needs a name for this run. Call watch("NAME"), or set RLVITALS_RUN.'
                )
            attach(
                call["trainer"], name, url, on_alert=on_alert, text=text, slices=slices, tags=tags
            )

    pipeline = SWIFT.require(SWIFT.module("swift.pipelines.train.rlhf"), "SwiftRLHF")
    Patcher(SWIFT, HookWarnings(run or "")).hook(pipeline, "train", attach_first, "trainer")
