"""The `verl.plugins` entry point. verl only imports it, so importing it is what switches it on."""

import os

_offline = os.environ.get("RLVITALS_OFFLINE", "").strip().lower() in ("1", "true", "yes", "on")

if _offline or os.environ.get("RLVITALS_URL", "").strip():
    try:
        from rlvitals.integrations.verl.install import install

        install()
    except Exception as error:
        # verl would hide an Exception in its debug log, and train unwatched.
        variable = "RLVITALS_OFFLINE" if _offline else "RLVITALS_URL"
        raise SystemExit(f"{error} To train without rlvitals, unset {variable}.") from error
