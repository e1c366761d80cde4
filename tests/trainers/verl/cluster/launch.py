"""Runs one of verl's programs with Ray's outside look-ups off.

python -m tests.trainers.verl.cluster.launch MODULE OVERRIDE...
"""

import os
import runpy
import sys
from unittest.mock import patch

from tests.trainers.verl.cluster.namespace import require_loopback_only


def main():
    require_loopback_only(os.environ["OUTER_NETWORK"])
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Or Ray finds its address by a route to outside.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # As verl sets it, before it imports Ray.
        GLOO_SOCKET_IFNAME="lo",
    )
    # `patch` raises if Ray has moved one of these, and so Ray does not start.
    for target, result in {
        "ray._private.node.Node.start_api_server": None,
        "ray._common.usage.usage_lib.get_cloud_from_metadata_requests": "unknown",
        "ray._private.accelerators.tpu._get_tpu_metadata": None,
        "ray._private.resource_and_label_spec.ResourceAndLabelSpec._get_current_node_accelerator": (
            None,
            0,
        ),
    }.items():
        patch(target, return_value=result).start()
    module = sys.argv.pop(1)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
