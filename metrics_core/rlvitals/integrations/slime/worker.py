"""Follow one of slime's training processes through each rollout, which is one step."""

from argparse import Namespace
from importlib import import_module
from typing import Any

from rlvitals import dialects
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.own_log import read_log
from rlvitals.integrations.patching import (
    HookRun,
    HookWarnings,
    PatchedCall,
    Patcher,
    recorded,
    recording,
)
from rlvitals.integrations.slime.loss import read_loss
from rlvitals.integrations.slime.responses import SlimeSamples
from rlvitals.integrations.slime.seams import (
    LOSS,
    MODEL,
    PROCESSING,
    SLIME,
    check_seams,
    logging_modules,
)
from rlvitals.integrations.training import closing_on_error
from rlvitals.reporting import identity
from rlvitals.reporting.reporter import Reporter
from rlvitals.reporting.transport import Transport
from rlvitals.reporting.values import check_name
from rlvitals.tensors.measure import measure

_SAMPLE_COLUMNS = {
    "reward": "local_raw_reward",
    "response_length": "response_lengths",
    "truncated_fraction": "truncated",
}

_worker: "SlimeWorker | None" = None


def init(args: Namespace) -> None:
    """Watch this training process. The run is named by `RLVITALS_RUN`, or else `--wandb-group`."""
    global _worker
    if _worker or not identity.enabled_by_environment():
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
    identity.switch("TEXT", default=False)
    check_seams()
    mpu = import_module("megatron.core").mpu
    computes_loss = mpu.is_pipeline_last_stage(ignore_virtual=True)
    if computes_loss and mpu.get_tensor_model_parallel_rank() == 0:
        _worker = SlimeWorker(args, run, mpu)


class SlimeWorker:
    """The hooks of one process. `mpu` is Megatron's module that knows the layout of the ranks."""

    def __init__(self, args: Namespace, run: str, mpu: Any) -> None:
        self._args, self._run, self._mpu = args, run, mpu
        self._warnings = HookWarnings(run)
        self._reporter: Reporter | None = None
        self._step: int | None = None
        self._slice: dict[str, int] | None = None
        self._samples: SlimeSamples | None = None

        loss, model = map(import_module, (LOSS, MODEL))
        metrics, logging = logging_modules()
        patcher = Patcher(SLIME, self._warnings)
        patcher.record(loss, "get_log_probs_and_entropy", "scores")
        patcher.record(loss, "compute_policy_loss", "surrogate")
        if hasattr(loss, "compute_cispo_loss"):
            patcher.record(loss, "compute_cispo_loss", "surrogate")
        patcher.record(loss, "compute_opsm_mask", "opsm")
        patcher.record(loss, "vanilla_tis_function", "correction")
        patcher.hook(loss, "load_function", self._record_custom_correction)
        patcher.hook(model, "train_one_step", self._begin_update)
        patcher.hook(model, "loss_function", self._measure_loss, activity="measuring a micro-batch")
        patcher.hook(logging, "log", self._copy_scalars)
        for module in metrics:
            patcher.hook(module, "log_rollout_data", self._begin_rollout)
            patcher.hook(module, "log_perf_data", self._end_rollout)
        for name in "setup_model_and_optimizer", "load_checkpoint", "train_one_step":
            patcher.hook(model, name, self._report_failure)

    def _report_failure(self, call: PatchedCall) -> HookRun:
        return closing_on_error(self._open_reporter)

    def _open_reporter(self) -> Reporter:
        """Made when it is first needed: `init` is not told its role, and a critic needs none."""
        self._reporter = self._reporter or Reporter(
            self._run,
            rank=self._mpu.get_data_parallel_rank(with_context_parallel=True),
            world_size=self._mpu.get_data_parallel_world_size(with_context_parallel=True),
            decode=self._tokenizer(),
            config=self._args,
        )
        return self._reporter

    def _tokenizer(self) -> Any:
        """With text on, load the tokenizer as slime's own rollouts do."""
        if identity.switch("TEXT", default=False):
            with self._warnings.catching("loading the tokenizer"):
                load = import_module(PROCESSING).load_tokenizer
                return load(self._args.hf_checkpoint, trust_remote_code=True)
        return None

    def _record_custom_correction(self, call: PatchedCall) -> HookRun:
        yield
        if call["path"] == self._args.custom_tis_function_path:
            call.result = recorded(call.result, "correction")

    def _begin_rollout(self, call: PatchedCall) -> None:
        self._step, self._slice, self._samples = call["rollout_id"], None, None
        self._open_reporter()
        if self._mpu.get_context_parallel_rank() == 0:
            self._measure_samples(call["rollout_data"])
        if self._mpu.get_context_parallel_world_size() == 1:
            self._samples = SlimeSamples(self._args, call["rollout_data"])
        else:
            self._warnings.absent(
                "rollouts and repetition_fraction", "context parallelism splits sequences."
            )

    def _measure_samples(self, data: dict[str, Any]) -> None:
        if "local_raw_reward" not in data and "raw_reward" in data:
            # Up to v0.3.1 every rank has the whole batch's rewards, and can't tell its own.
            is_first = self._mpu.get_data_parallel_rank(with_context_parallel=True) == 0
            data = data | {"local_raw_reward": data["raw_reward"] if is_first else []}
        for metric, column in _SAMPLE_COLUMNS.items():
            if column not in data:
                self._warnings.absent(metric, f"slime's training data has no {column!r}.")
                continue
            with self._warnings.catching(f"measuring {metric}"):
                self._log(measure({metric: data[column]}))

    def _begin_update(self, call: PatchedCall) -> None:
        self._slice = {"update": call["step_id"]}

    def _measure_loss(self, call: PatchedCall) -> HookRun:
        with recording() as calls:
            yield
        if call["args"].loss_type == "value_loss":
            return
        if not calls["surrogate"]:
            self._warnings.absent("token metrics", "the loss is not slime's policy loss.")
        elif self._step is None:
            self._warnings.absent("token metrics", "slime trained without log_rollout_data.")
        else:
            whole_sequences = self._mpu.get_context_parallel_world_size() == 1
            batch = read_loss(call, calls, self._warnings, whole_sequences)
            self._log(batch.stats())
            with self._warnings.catching("logging rollouts"):
                self._log_rollouts(self._step, call["batch"], batch)

    def _log_rollouts(self, step: int, given: dict[str, Any], batch: MicroBatch) -> None:
        if self._reporter and self._samples:
            rollouts = self._samples.rollouts(given, batch, is_first=self._slice == {"update": 0})
            if rollouts is not None:
                self._reporter.log(step, rollouts)

    def _copy_scalars(self, call: PatchedCall) -> None:
        logged = {name: each for name, each in call["metrics"].items() if name != call["step_key"]}
        log = read_log("slime", dialects.SLIME, logged)
        self._log(log.own | log.copies)

    def _end_rollout(self, call: PatchedCall) -> HookRun:
        self._slice = self._samples = None
        yield
        step, self._step = self._step, None
        if self._reporter and step is not None:
            self._reporter.end_step(step)
            # Ray kills this process without an exit hook: with `--release-train`, every time.
            if step + 1 == self._args.num_rollout or getattr(self._args, "release_train", False):
                self._reporter.close()
                self._reporter = None

    def _log(self, stats: Any) -> None:
        if self._reporter and self._step is not None:
            self._reporter.log(self._step, stats, self._slice)
