"""Watch slime: `--custom-megatron-init-path rlvitals.integrations.slime.init`.

slime's custom loss hook would be the obvious seam, but any `--loss-type` other than `policy_loss`
makes slime run a forward pass for the old log-probs that it can otherwise skip.
"""

from argparse import Namespace
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rlvitals.integrations import seams
from rlvitals.integrations.offloading import make_reporter
from rlvitals.integrations.packed import Packed
from rlvitals.integrations.taps import Call, Function, Taps, around, uses
from rlvitals.reporting import identity
from rlvitals.reporting.reporter import Reporter
from rlvitals.reporting.transport import Transport
from rlvitals.reporting.values import check_name
from rlvitals.tensors.measure import measure

__all__ = ["init"]

_SLIME = "slime", "at commit 624b824"
_LOSS, _MODEL = "slime.backends.megatron_utils.loss", "slime.backends.megatron_utils.model"
_SHARDS = "slime.backends.megatron_utils.cp_utils"
_METRICS, _LOGGING = "slime.observability.train_metric_utils", "slime.observability.logging_utils"

# A module, a function that is looked up in it, its caller there, and parameters that we read.
_SEAMS: tuple[tuple[str, str, str | None, tuple[str, ...]], ...] = (
    (_MODEL, "train_one_step", "train", ("step_id",)),
    (_MODEL, "loss_function", "train_one_step", ("args", "batch")),
    (_LOSS, "get_log_probs_and_entropy", "policy_loss_function", ()),
    (_LOSS, "compute_policy_loss", "policy_loss_function", ("advantages", "eps_clip_high")),
    (_LOSS, "compute_cispo_loss", "policy_loss_function", ("advantages", "eps_clip_high")),
    (_LOSS, "compute_opsm_mask", "policy_loss_function", ()),
    (_LOSS, "vanilla_tis_function", "policy_loss_function", ("pg_loss",)),
    (_LOSS, "load_function", "policy_loss_function", ("path",)),
    (_SHARDS, "slice_log_prob_with_cp", None, ("total_length", "response_length")),
    (_METRICS, "log_rollout_data", None, ("rollout_id", "rollout_data")),
    (_METRICS, "log_perf_data", None, ()),
    (_LOGGING, "log", None, ("metrics", "step_key")),
)

_watcher: "_Watcher | None" = None


def init(args: Namespace) -> None:
    """Watch this training process. The run is named by `RLVITALS_RUN`, or else `--wandb-group`."""
    global _watcher
    if _watcher or not identity.enabled_by_environment():
        return
    run = identity.setting("RUN") or getattr(args, "wandb_group", None)
    if not run:
        raise ValueError(
            "rlvitals needs a name for this run. Pass --wandb-group, or set RLVITALS_RUN in "
            "--train-env-vars."
        )
    # Every rank checks, so that none is left waiting for one that failed.
    check_name("run", run)
    Transport(identity.setting("URL"), identity.setting("TOKEN"))
    _check_seams()
    mpu = import_module("megatron.core").mpu
    if mpu.get_tensor_model_parallel_rank() == 0 and mpu.is_pipeline_last_stage(
        ignore_virtual=True
    ):
        _watcher = _Watcher(args, run, mpu)


def _check_seams() -> None:
    for path, name, caller, parameters in _SEAMS:
        try:
            module = import_module(path)
        except ModuleNotFoundError as error:
            raise seams.moved(*_SLIME, f"{path} can't be imported ({error})") from error
        seams.require(*_SLIME, module, name, *parameters)
        if caller and not uses(seams.require(*_SLIME, module, caller), name):
            raise seams.moved(*_SLIME, f"{path}.{caller} does not call {name}")


class _Watcher:
    """Follows one process through each rollout, which is one step."""

    def __init__(self, args: Namespace, run: str, mpu: Any) -> None:
        self._args, self._run, self._mpu = args, run, mpu
        self._notes, self._taps = seams.Notes(run), Taps()
        self._reporter: Reporter | None = None
        self._step: int | None = None
        self._slice: dict[str, int] | None = None

        loss, model, metrics = map(import_module, (_LOSS, _MODEL, _METRICS))
        self._pure_corrections = loss.vanilla_tis_function, getattr(loss, "icepop_function", None)
        self._shard = import_module(_SHARDS).slice_log_prob_with_cp
        self._taps.tap(loss, "get_log_probs_and_entropy", "scores")
        self._taps.tap(loss, "compute_policy_loss", "surrogate")
        self._taps.tap(loss, "compute_cispo_loss", "surrogate")
        self._taps.tap(loss, "compute_opsm_mask", "opsm")
        self._taps.tap(loss, "vanilla_tis_function", "correction")
        around(loss, "load_function", self._load)
        around(metrics, "log_rollout_data", self._begin)
        around(model, "train_one_step", self._update)
        around(model, "loss_function", self._loss)
        around(import_module(_LOGGING), "log", self._scalars)
        around(metrics, "log_perf_data", self._end)

    def _load(self, load: Function, path: str) -> Any:
        function = load(path)
        if path == self._args.custom_tis_function_path:
            return partial(self._taps.call, "correction", function)
        return function

    def _begin(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._notes.harmless("starting a rollout"):
            given = Call(original, args, kwargs, None).arguments
            # Made here because `init` is not told its role, and a critic never gets this far.
            self._reporter = self._reporter or make_reporter(
                self._run,
                url=None,
                rank=self._mpu.get_data_parallel_rank(with_context_parallel=True),
                world_size=self._mpu.get_data_parallel_world_size(with_context_parallel=True),
            )
            self._step, self._slice = given["rollout_id"], None
            if self._mpu.get_context_parallel_rank() == 0:
                self._samples(given["rollout_data"])
        return original(*args, **kwargs)

    def _samples(self, data: dict[str, Any]) -> None:
        for metric, key in (
            ("reward", "local_raw_reward"),
            ("response_length", "response_lengths"),
            ("truncated_fraction", "truncated"),
        ):
            if key not in data:
                self._notes.absent(metric, f"slime's training data has no {key!r}.")
                continue
            with self._notes.harmless(f"measuring {metric}"):
                self._log(measure({metric: data[key]}))

    def _update(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._notes.harmless("starting an update"):
            self._slice = {"update": Call(original, args, kwargs, None).arguments["step_id"]}
        return original(*args, **kwargs)

    def _loss(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._taps.recording() as calls:
            result = original(*args, **kwargs)
        with self._notes.harmless("measuring a micro-batch"), torch.no_grad():
            given = Call(original, args, kwargs, None).arguments
            if given["args"].loss_type == "value_loss":
                pass
            elif "surrogate" not in calls:
                self._notes.absent("token metrics", "the loss is not slime's policy loss.")
            elif self._step is None:
                self._notes.absent("token metrics", "slime trained without log_rollout_data.")
            else:
                self._log(self._packed(given["args"], given["batch"], calls).stats())
        return result

    def _packed(self, args: Namespace, batch: dict[str, Any], calls: dict[str, Call]) -> Packed:
        scores, surrogate = calls["scores"].result[1], calls["surrogate"]
        given, logp = surrogate.arguments, torch.cat(scores["log_probs"])
        sampled, scored = _joined(batch.get("rollout_log_probs")), _joined(batch.get("log_probs"))
        if scored is None:  # slime skipped that pass, and uses these in its place.
            scored = logp
        packed = Packed(
            cu_seqlens=[0, *accumulate(map(len, scores["log_probs"]))],
            whole=self._mpu.get_context_parallel_world_size() == 1,
            mask=self._local(batch["loss_masks"], batch),
            logp=logp,
            old_logp=sampled if args.use_rollout_logprobs and sampled is not None else scored,
            loss=surrogate.result[0],
            clip=(given["eps_clip"], given["eps_clip_high"]),
            entropy=_joined(scores.get("entropy")),
            ref_logp=_joined(batch.get("ref_log_probs")),
            mismatch=None if sampled is None else (scored, sampled),
        )
        if args.advantage_estimator in ("gspo", "cispo"):
            packed.clipped = surrogate.result[1]
            self._notes.absent("clipfrac_high and clipfrac_low", "this loss has its own clip.")
        else:
            packed.advantages = given["advantages"]
        if sampled is None:
            self._notes.absent("k3", "the rollouts have no rollout_log_probs.")
        if not packed.whole:
            self._notes.absent(
                "seq_rejection_fraction, or detail by sequence and length",
                "context parallelism splits sequences.",
            )
        self._add_rejection(packed, batch, calls)
        return packed

    def _add_rejection(self, packed: Packed, batch: dict[str, Any], calls: dict[str, Call]) -> None:
        if correction := calls.get("correction"):
            packed.loss = correction.result[0]
            packed.kept = packed.mask & self._local(correction.result[1], batch)
            if correction.function in self._pure_corrections:
                # They return only the weighted loss, so the weights are what a loss of 1 becomes.
                ones = correction.kwargs | {"pg_loss": torch.ones_like(packed.loss)}
                packed.weights = correction.function(*correction.args, **ones)[0]
            else:
                self._notes.absent("is_weight", "a custom TIS function does not return weights.")
        if opsm := calls.get("opsm"):
            packed.kept = (packed.mask if packed.kept is None else packed.kept) & (
                opsm.result[0] != 0
            )
        if packed.kept is None:
            self._notes.absent("rejection_fraction", "neither --use-tis nor --use-opsm is on.")

    def _local(self, masks: list[Tensor], batch: dict[str, Any]) -> Tensor:
        """Masks are whole, while log-probs are this context-parallel rank's shards."""
        rows = zip(masks, batch["total_lengths"], batch["response_lengths"], strict=True)
        return torch.cat([self._shard(*row) for row in rows]) != 0

    def _scalars(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._notes.harmless("copying slime's own scalars"):
            given = Call(original, args, kwargs, None).arguments
            logged = {k: v for k, v in given["metrics"].items() if k != given["step_key"]}
            self._log(seams.own_scalars("slime", logged))
        return original(*args, **kwargs)

    def _end(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._slice = None
        result = original(*args, **kwargs)
        with self._notes.harmless("ending a rollout"):
            step, self._step = self._step, None
            if self._reporter and step is not None:
                self._reporter.end_step(step)
                if step + 1 == self._args.num_rollout:  # Ray may kill us without an exit hook.
                    self._reporter.close()
        return result

    def _log(self, stats: Any) -> None:
        if self._reporter and self._step is not None:
            self._reporter.log(self._step, stats, self._slice)


def _joined(tensors: list[Tensor] | None) -> Tensor | None:
    return torch.cat(tensors) if tensors else None
