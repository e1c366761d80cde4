"""Hooks into trainers. Each integration fails clearly at set-up, and after that only warns.

There is a package for each trainer, and all of them are built from the same parts:

- `seams` checks at set-up that the trainer's private functions are still there.
- `versions` lists the versions that were tested, for a warning and for `rlvitals doctor`.
- `patching` wraps those functions, and turns any error in our own hooks into a warning.
- `micro_batch` defines the token metrics. A trainer only fills a `MicroBatch` with its tensors.
- `own_log` passes on the scalars that a trainer logs itself.
- `training` ends a run with its trainer's loop, or with its exception.
"""
