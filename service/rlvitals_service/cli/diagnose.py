"""`rlvitals diagnose`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.cli.options import (
    AsJson,
    Encoding,
    FirstStep,
    LastStep,
    Token,
    Url,
    print_json,
)
from rlvitals_service.cli.serve import Config


def diagnose(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE_OR_RUN...",
            help="A stored run, or .npz or JSON Lines files of per-token log-probs.",
        ),
    ],
    role: Annotated[
        str | None, typer.Option(help="Which of the run's roles.", show_default="one with rollouts")
    ] = None,
    first: FirstStep = None,
    last: LastStep = None,
    config: Config = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    encoding: Encoding = None,
) -> None:
    """Name the cause of a mismatch between the trainer's and the sampler's log-probs.

    The exit status is 1 if the rule `mismatch` would warn, 0 if not, and 2 on an error.
    """
    from rlvitals_service import settings
    from rlvitals_service.alerts.causes import would_warn

    rules = settings.load(config).alerts.rules_for(sources[0])
    selection = {"role": role, "from": first, "to": last}
    # A run is often named after its output folder, so a folder is taken for a run.
    if len(sources) == 1 and not Path(sources[0]).is_file():
        answer = _of_run(SidecarConnection(url, token), sources[0], selection)
    elif any(value is not None for value in selection.values()):
        raise SetupError(
            "--role, --from and --to are for a stored run. Leave them out, and name the files of "
            "the steps that you want."
        )
    else:
        answer = _of_files([Path(each) for each in sources], encoding)

    causes = [each["cause"] for each in answer["findings"]]
    answer["warns"] = would_warn(causes, answer["k3"], rules)
    if as_json:
        print_json(answer)
    else:
        _print_report(answer)
    if answer["warns"]:
        raise typer.Exit(1)


def _of_run(client: SidecarConnection, run: str, selection: dict[str, Any]) -> dict[str, Any]:
    try:
        answer: dict[str, Any] = client.get("/v1/diagnosis", run=run, **selection)
    except SetupError as error:
        raise SetupError(f"{run!r} is not a file, so it was taken for a run. {error}") from None
    if answer["cause"] is None:
        raise SetupError(answer["hint"])
    return answer


def _of_files(paths: list[Path], encoding: str | None) -> dict[str, Any]:
    """The same fields as the sidecar's answer, less those that only a run has."""
    import msgspec

    from rlvitals import diagnosis
    from rlvitals_service.importers.rollout_dumps import RolloutDump

    dump = RolloutDump()
    for path in paths:
        dump.read(path, encoding)
    found = diagnosis.diagnose(dump.responses)
    found.notes += dump.notes
    return {**msgspec.to_builtins(found), "cause": found.cause, "report": str(found)}


def _print_report(answer: dict[str, Any]) -> None:
    if "role" in answer:
        first, last = answer["first_step"], answer["last_step"]
        steps = f"step {last}" if first == last else f"steps {first} to {last}"
        print(f"Role {plain(answer['role'])}, {steps}")
    print("\n".join(map(plain, answer["report"].split("\n"))))
    if not answer["warns"] and answer["cause"] not in ("none", "unknown"):
        print(
            "\nThis would raise no warning. Either the config allows it, or it can be a model's\n"
            "normal state and k3 is within its limit."
        )
