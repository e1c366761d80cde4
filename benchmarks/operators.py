"""Count the operators that a micro-batch starts on an accelerator. See benchmarks/README.md.

Run it from the repository's root: python -m benchmarks.operators
"""

from collections.abc import Callable
from functools import partial

import torch

import rlvitals as rv
from rlvitals.integrations.micro_batch import MicroBatch
from tests.support.operators import device_operators


def library_calls(reject: rv.Reject, tokens: torch.Tensor, mask: torch.Tensor, **packing) -> None:
    """The calls that `benchmarks.core` times."""
    rv.correct(tokens, tokens, mask, rv.Correction(rv.Weights("token", 2), [reject]), **packing)
    rv.policy_stats(tokens, tokens, mask, advantages=tokens, **packing)


def integration(tokens: torch.Tensor, mask: torch.Tensor, **packing) -> None:
    """What a hook measures if its trainer has a reference, a sampler, weights and rejection."""
    MicroBatch(
        mask=mask,
        logp=tokens,
        old_logp=tokens,
        ref_logp=tokens,
        rollout_logp=tokens,
        recomputed_logp=tokens,
        entropy=tokens,
        advantages=tokens,
        dual_clip=3.0,
        loss=tokens,
        kept=mask,
        weights=tokens,
        weight_truncated=tokens,
        **packing,
    ).stats()


CASES: dict[str, Callable[..., None]] = {
    "`seq_mean_k3`": partial(library_calls, rv.Reject("seq_mean_k3", 0.00125)),
    "`token_ratio`": partial(library_calls, rv.Reject("token_ratio", 1.1, 0.9)),
    "An integration": integration,
}


def count(case: str, layout: str, sequences: int, length: int) -> int:
    """The `meta` device runs an accelerator's code path, and computes nothing."""
    shape = (sequences, length) if layout == "padded" else (sequences * length,)
    tokens = torch.empty(shape, device="meta")
    offsets = torch.empty(sequences + 1, dtype=torch.int32, device="meta")
    packing = {"cu_seqlens": offsets} if layout == "packed" else {}
    return len(device_operators(partial(CASES[case], tokens, tokens.bool(), **packing)))


def main() -> None:
    sizes = (8, 1024), (16, 8192), (64, 16384), (640, 16384)
    print("| Padded, packed |", " | ".join("{}×{:,}".format(*size) for size in sizes), "|")
    print("|---" * (1 + len(sizes)) + "|")
    for case in CASES:
        cells = [
            f"{count(case, 'padded', *size)}, {count(case, 'packed', *size)}" for size in sizes
        ]
        print("|", " | ".join([case, *cells]), "|")


if __name__ == "__main__":
    main()
