"""The versions of each trainer that the tests have run. This imports no trainer, nor torch."""

import re
from importlib import metadata

TESTED = {
    "trl": ("0.26", "1.12", "1.20"),
    "ms-swift": ("4.6",),
    "unsloth": ("2026.10",),
    "verl": ("0.9.1",),
    "slime": ("0.3.0", "0.3.1"),
    "areal": ("1.0.4", "2.0.0"),
}
"""By the name of the trainer's distribution. `1.20` stands for every `1.20.x`."""


def installed_version(trainer: str) -> str | None:
    """None if the trainer is absent, or is only a folder on the path."""
    try:
        return metadata.version(trainer)
    except metadata.PackageNotFoundError:
        return None


def tested_versions(trainer: str) -> str:
    """As text, such as `1.12 and 1.20`."""
    *earlier, last = TESTED[trainer]
    return f"{', '.join(earlier)} and {last}" if earlier else last


def version_warning(trainer: str) -> str | None:
    """What a user should know of the installed version, or None if it is tested or unknown."""
    version = installed_version(trainer) if trainer in TESTED else None
    if version is None or any(
        re.fullmatch(re.escape(tested) + r"(\.\d+)*(\+.*)?", version) for tested in TESTED[trainer]
    ):
        return None
    if trainer == "verl" and re.match(r"0\.[0-8](?!\d)", version):
        return (
            f"verl {version} has no plugin loader, so it reports nothing to rlvitals. Upgrade to "
            f"verl {TESTED[trainer][-1]}, or follow its log with `rlvitals watch`."
        )
    return (
        f"{trainer} {version} is untested: rlvitals is tested with {tested_versions(trainer)}. "
        "Compare the first steps' metrics with the trainer's own log."
    )
