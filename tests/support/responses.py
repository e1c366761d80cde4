"""Made-up responses, for tests of the sidecar's side of rollouts."""

import msgspec
import numpy as np

from rlvitals.rollouts import Response, packing


def response(length=20, shift=0.0, seed=0, **fields):
    """Every token's log-ratio is `shift`."""
    sampled = -np.random.default_rng(seed).exponential(1.0, length).astype(np.float32) - 1
    mask = np.ones(length, bool)
    return Response(**{"logp": sampled + shift, "rollout_logp": sampled, "mask": mask} | fields)


def upload_body(run, step, responses, **fields):
    packed = [packing.pack(each) for each in responses]
    upload = packing.RolloutUpload(run=run, step=step, responses=packed, **fields)
    return msgspec.json.encode(upload)
