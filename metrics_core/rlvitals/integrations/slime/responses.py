"""Make a `Rollouts` of each micro-batch. slime trains on a sample once, so none is sent twice."""

from argparse import Namespace
from typing import Any

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.rollouts import Rollouts


class SlimeSamples:
    """One rollout's training data, which has what slime's micro-batches leave out."""

    def __init__(self, args: Namespace, data: dict[str, Any]) -> None:
        self._args, self._data = args, data
        # A micro-batch does not name its samples, but it holds their very tensors.
        self._rows = {id(tokens): row for row, tokens in enumerate(data["tokens"])}

    def rollouts(self, given: dict[str, Any], batch: MicroBatch, is_first: bool) -> Rollouts | None:
        """The micro-batch's responses, or None if no log-probs are from before training.

        Args:
            given: What slime gave its loss.
            batch: What was read of that loss. Its sequences must be whole.
            is_first: This is the rollout's first update, so the policy has not trained on it yet.
        """
        logp, rollout_logp = batch.recomputed_logp, batch.rollout_logp
        if not (is_first or given.get("log_probs")):
            logp, rollout_logp = rollout_logp, None
        if logp is None:
            return None
        rows = [self._rows[id(tokens)] for tokens in given["unconcat_tokens"]]

        def column(name: str) -> list[Any] | None:
            values = self._data.get(name)
            return None if values is None else [values[row] for row in rows]

        entropy: Any = column("entropy")  # With `--use-rollout-entropy`.
        if entropy is None and is_first and not self._args.keep_old_actor:
            entropy = batch.entropy
        if self._args.rollout_top_p != 1.0:  # Log-probs are then over the sampler's nucleus alone.
            entropy = None
        lengths = zip(given["unconcat_tokens"], given["response_lengths"], strict=True)
        parts = [tokens.split([len(tokens) - length, length]) for tokens, length in lengths]
        indices, sources = column("sample_indices"), column("source_names")
        return Rollouts(
            logp,
            rollout_logp,
            batch.mask,
            entropy=entropy,
            tokens=[response for _, response in parts],
            kept=batch.kept,
            rewards=column("local_raw_reward"),
            groups=indices and [self._group(index) for index in indices],
            ids=indices,
            labels={"source": sources} if sources else None,
            prompts=[prompt for prompt, _ in parts],
            cu_seqlens=batch.cu_seqlens,
        )

    def _group(self, index: int | None) -> int | None:
        """slime's data source numbers a prompt's samples one after another."""
        return None if index is None else index // self._args.n_samples_per_prompt
