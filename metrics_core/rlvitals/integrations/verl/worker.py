"""The role `trainer`: policy drift, from the tensors that the actor's loss is given.

verl pads and aligns its tensors with host syncs. Recording its own calls repeats none of them.
"""

from types import ModuleType
from typing import Any

from rlvitals.integrations.patching import (
    HookRun,
    HookWarnings,
    PatchedCall,
    hooked,
    recorded,
    recording,
)
from rlvitals.integrations.training import closing_on_error
from rlvitals.integrations.verl.correction import correction_detail, label_mismatch
from rlvitals.integrations.verl.launch import STEP_INFO, StepInfo
from rlvitals.integrations.verl.loss import read_loss, read_origins
from rlvitals.integrations.verl.seams import patcher
from rlvitals.reporting.identity import DefaultAttempt
from rlvitals.reporting.reporter import Reporter


def hook_worker(module: ModuleType) -> None:
    worker = getattr(module, "TrainingWorker", module)
    patcher.hook(worker, "train_mini_batch", _follow_batch, "data")
    patcher.hook(worker, "train_batch", _count_update, "data")


def hook_losses(module: ModuleType) -> None:
    patcher.hook(module, "get_policy_loss_fn", _record_policy_loss, "name")
    patcher.record(module, "no_padding_2_padding", "aligned", "tensor")
    patcher.record(module, "kl_penalty", "reference", "ref_logprob")


def hook_distillation(module: ModuleType) -> None:
    patcher.hook(module, "get_policy_loss_fn", _record_distillation_loss, "name")


def hook_algorithms(module: ModuleType) -> None:
    patcher.record(module, "agg_loss", "aggregated", "loss_mat", "loss_mask")


def _record_policy_loss(call: PatchedCall) -> HookRun:
    yield
    call.result = recorded(call.result, "policy")


def _record_distillation_loss(call: PatchedCall) -> HookRun:
    yield
    call.result = recorded(call.result, "distillation")


def _follow_batch(call: PatchedCall) -> HookRun | None:
    """Only the actor's batches carry a `StepInfo`, and evaluation never gets here."""
    worker, data = call["self"], call["data"]
    if not hasattr(data, "get_non_tensor") or STEP_INFO not in data:
        return None
    info = data.get_non_tensor(STEP_INFO)
    watcher: VerlWorker | None = getattr(worker, "_rlvitals", None)
    if watcher is None or watcher.launch != (info["run"], info["attempt"], info["fit"]):
        if watcher:
            watcher.close()
        watcher = worker._rlvitals = VerlWorker(worker, info)
    return watcher.follow_batch(worker, info)


def _count_update(call: PatchedCall) -> HookRun:
    yield
    if watcher := getattr(call["self"], "_rlvitals", None):
        watcher.update += 1


class VerlWorker:
    """One worker's part in one launch. It has no reporter if it has no data of its own."""

    def __init__(self, worker: Any, info: StepInfo) -> None:
        self.launch = info["run"], info["attempt"], info["fit"]
        self.update = 0
        self._step, self._first_version = info["step"], info["first_version"]
        self._warnings = HookWarnings(info["run"])
        self._saw_policy_loss = False
        self._reporter: Reporter | None = None
        with self._warnings.catching("starting a worker's reporter"):
            self._reporter = self._make_reporter(worker, info)

    def _make_reporter(self, worker: Any, info: StepInfo) -> Reporter | None:
        engine = worker.engine
        if not engine.is_mp_src_rank_with_outputs():
            return None
        if getattr(worker.engine_config, "dynamic_context_parallel", False):
            self._warnings.absent("policy drift", "dynamic context parallelism is not supported.")
            return None
        return Reporter(
            info["run"],
            rank=engine.get_data_parallel_rank(),
            world_size=engine.get_data_parallel_size(),
            attempt=DefaultAttempt(info["attempt"]) if info["default_attempt"] else info["attempt"],
        )

    def follow_batch(self, worker: Any, info: StepInfo) -> HookRun:
        """Hook the worker's loss during all the updates on one batch."""
        if self._reporter is None:
            return
        if info["step"] != self._step:
            self._step, self.update = info["step"], 0
        loss = worker.loss_fn
        worker.loss_fn = hooked(loss, self._measure_loss, self._warnings, "measuring policy drift")
        try:
            yield from closing_on_error(lambda: self._reporter)
        finally:
            worker.loss_fn = loss
        if not self._saw_policy_loss:
            self._warnings.absent("policy drift", "the actor's loss does not call verl's ppo_loss.")
        if info["ends_step"]:
            self._reporter.end_step(self._step)
        if info["ends_run"]:  # Ray may kill a worker without running its exit handlers.
            self.close()

    def close(self) -> None:
        if self._reporter:
            self._reporter.close()
            self._reporter = None

    def _measure_loss(self, call: PatchedCall) -> HookRun:
        with recording() as calls:
            yield
        if calls["policy"] and self._reporter:
            self._saw_policy_loss = True
            batch = read_loss(call, calls, self._warnings)
            origins = read_origins(call).renumbered(self._first_version)
            if calls["correction"]:
                label_mismatch(batch, origins, self._step)
            else:
                batch.slices = origins.labels()
            update = {"update": self.update}
            self._reporter.log(self._step, batch.stats(), update)
            if batch.kept is not None:
                stats = correction_detail(batch, calls["correction"][-1], origins)
                self._reporter.log(self._step, stats, update)
