"""The options and output that several commands share."""

import json
from typing import Annotated, Any

import typer

Url = Annotated[
    str | None,
    typer.Option(envvar="RLVITALS_URL", help="The sidecar.", show_default="127.0.0.1:9747"),
]
Token = Annotated[str | None, typer.Option(envvar="RLVITALS_TOKEN", help="The sidecar's token.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RoleName = Annotated[str, typer.Option(help="Which of the run's roles.")]
FirstStep = Annotated[int | None, typer.Option("--from", help="The first step.")]
LastStep = Annotated[int | None, typer.Option("--to", help="The last step.")]
Encoding = Annotated[
    str | None,
    typer.Option(
        help="The file's encoding, such as gbk.", show_default="UTF-8, UTF-16 or Windows-1252"
    ),
]
MappedNames = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="THEIRS=OURS",
        help="Also store one of the file's names as a built-in metric. It can be repeated.",
    ),
]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
