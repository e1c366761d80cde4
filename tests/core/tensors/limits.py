"""Let small batches on the CPU reach the code for large ones, and for accelerators."""

from rlvitals.tensors.engine import blocks, grid, reduction


def use_small_limits(patch, seed):
    patch.setattr(reduction, "CPU_CHUNK", 40)
    patch.setattr(reduction, "DEVICE_CHUNK", 40)
    patch.setattr(grid, "MAX_WIDTH", 20)
    patch.setattr(grid, "SKIP_PADDING_FROM", 0)
    patch.setattr(grid, "SKIP_PADDING_WIDTH", 0)
    patch.setattr(blocks, "SLICE_FROM", 0)
    if seed % 2:  # Cut sequences as an accelerator does.
        patch.setattr(grid, "_is_readable", lambda _: False)
