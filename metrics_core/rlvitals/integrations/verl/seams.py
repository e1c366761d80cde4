"""What all of the plugin's hooks share. They are installed before the run has a name."""

from rlvitals.integrations.patching import HookWarnings, Patcher
from rlvitals.integrations.seams import Seams

VERL = Seams("verl")
plugin_warnings = HookWarnings("verl")
patcher = Patcher(VERL, plugin_warnings)
