"""The `verl.plugins` entry point. verl only imports it, so importing it is what switches it on."""

import os

if os.environ.get("RLVITALS_URL", "").strip():
    try:
        from rlvitals.integrations.verl.install import install

        install()
    except Exception as error:
        # verl would hide an Exception in its debug log, and train unwatched.
        raise SystemExit(f"{error} To train without rlvitals, unset RLVITALS_URL.") from error
