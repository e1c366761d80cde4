"""The role `trainer`: policy drift, from the tensors that the actor's loss is given."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from rlvitals.integrations.seams import Notes
from rlvitals.integrations.verl.correction import correction_stats
from rlvitals.integrations.verl.hooks import Call, Seen, around, recorder, recording, wrapped
from rlvitals.integrations.verl.launch import TICKET, Ticket
from rlvitals.reporting.reporter import Reporter
from rlvitals.stats import Stats
from rlvitals.tensors.measure import measure
from rlvitals.tensors.mismatch import mismatch_stats
from rlvitals.tensors.policy import policy_stats


def hook_worker(module: ModuleType) -> None:
    worker = getattr(module, "TrainingWorker", module)
    around(worker, "train_mini_batch", "data", hook=_train)
    around(worker, "train_batch", "data", hook=_update)


def hook_losses(module: ModuleType) -> None:
    around(module, "get_policy_loss_fn", "name", hook=_policy_loss)
    around(module, "no_padding_2_padding", "tensor", hook=recorder("aligned"))
    around(module, "kl_penalty", "ref_logprob", hook=recorder("reference"))


def hook_distillation(module: ModuleType) -> None:
    around(module, "get_policy_loss_fn", "name", hook=_distillation_loss)


def hook_algorithms(module: ModuleType) -> None:
    around(module, "agg_loss", "loss_mat", "loss_mask", hook=recorder("aggregated"))


def _policy_loss(call: Call) -> Any:
    return wrapped(call(), recorder("policy"))


def _distillation_loss(call: Call) -> Any:
    return wrapped(call(), recorder("distillation"))


def _train(call: Call) -> Any:
    """All of a batch's updates. Only the actor's have a ticket, and evaluation never gets here."""
    worker, data = call["self"], call["data"]
    if not hasattr(data, "get_non_tensor") or TICKET not in data:
        return call()
    ticket = data.get_non_tensor(TICKET)
    watch = getattr(worker, "_rlvitals", None)
    if watch is None or not watch.follows(ticket):
        watch = worker._rlvitals = _Watch(worker, ticket)
    if watch.reporter is None:
        return call()
    watch.begin(ticket)
    loss = worker.loss_fn
    worker.loss_fn = watch.watching(loss)
    try:
        result = call()
    finally:
        worker.loss_fn = loss
    watch.end(watch.reporter)
    return result


def _update(call: Call) -> Any:
    result = call()
    if watch := getattr(call["self"], "_rlvitals", None):
        watch.update += 1
    return result


class _Watch:
    """One worker's part in one launch. It has no reporter if it has no data of its own."""

    def __init__(self, worker: Any, ticket: Ticket) -> None:
        self._ticket = ticket
        self._notes = Notes(ticket["run"])
        self._saw_policy = self._only_distils = False
        self.update = 0
        self.reporter: Reporter | None = None
        with self._notes.harmless("starting a worker's reporter"):
            self.reporter = self._start(worker)

    def _start(self, worker: Any) -> Reporter | None:
        engine = worker.engine
        if not engine.is_mp_src_rank_with_outputs():
            return None
        if getattr(worker.engine_config, "dynamic_context_parallel", False):
            self._notes.absent("policy drift", "dynamic context parallelism is not supported.")
            return None
        return Reporter(
            self._ticket["run"],
            rank=engine.get_data_parallel_rank(),
            world_size=engine.get_data_parallel_size(),
            attempt=self._ticket["attempt"],
        )

    def follows(self, ticket: Ticket) -> bool:
        mine = self._ticket
        return (mine["run"], mine["attempt"]) == (ticket["run"], ticket["attempt"])

    def begin(self, ticket: Ticket) -> None:
        if ticket["step"] != self._ticket["step"]:
            self.update = 0
        self._ticket = ticket

    def end(self, reporter: Reporter) -> None:
        if not self._saw_policy:
            self._notes.absent("policy drift", "the actor's loss does not call verl's ppo_loss.")
        if self._ticket["ends_step"]:
            reporter.end_step(self._ticket["step"])
        if self._ticket["ends_run"]:  # Ray may kill a worker without running its exit handlers.
            reporter.close()
            self.reporter = None

    def watching(self, loss: Any) -> Any:
        distilling = getattr(loss, "keywords", {}).get("distillation_config")
        self._only_distils = distilling is not None and not getattr(
            getattr(distilling, "distillation_loss", None), "use_task_rewards", True
        )

        def watched(*args: Any, **kwargs: Any) -> Any:
            with recording() as seen:
                result = loss(*args, **kwargs)
            if seen["policy"] and self.reporter:
                self._saw_policy = True
                with self._notes.harmless("measuring policy drift"):
                    stats = _labelled(self._measure(seen, kwargs["model_output"]), kwargs["data"])
                    self.reporter.log(self._ticket["step"], stats, {"update": self.update})
            return result

        return watched

    def _measure(self, seen: Seen, model_output: Mapping[str, Any]) -> Stats:
        # Without task rewards verl discards the task's loss, and trains on the teacher's own.
        [policy] = seen["distillation" if self._only_distils else "policy"]
        config, mask, stats = policy["config"], policy["response_mask"], Stats()
        for correction in seen["correction"]:  # In bypass mode the task's loss rejects tokens.
            if self._only_distils:
                self._notes.absent("rejection_fraction", "distillation discards the rejection.")
                stats += mismatch_stats(policy["log_prob"], correction["rollout_log_prob"], mask)
            else:
                stats += correction_stats(correction)
                _, mask, _ = correction.result
        entropy = model_output.get("entropy")
        stats += policy_stats(
            policy["log_prob"],
            policy["old_log_prob"],
            mask,
            advantages=policy["advantages"] if self._clips_as_ppo(config) else None,
            clip=[
                config.clip_ratio if side is None else side
                for side in (config.clip_ratio_low, config.clip_ratio_high)
            ],
            entropy=next((c.result for c in seen["aligned"] if c["tensor"] is entropy), None),
            ref_logp=next((c["ref_logprob"] for c in seen["reference"]), None),
        )
        for call in seen["aggregated"]:
            if call.result is policy.result[0]:
                return stats + measure({"policy_loss": call["loss_mat"]}, call["loss_mask"])
        self._notes.absent("policy_loss", "this loss_mode has no loss per token.")
        return stats

    def _clips_as_ppo(self, config: Any) -> bool:
        if self._only_distils:
            mode = config.policy_loss_mode
        else:
            mode = config.policy_loss.get("loss_mode", "vanilla")
        if mode == "bypass_mode":
            mode = config.policy_loss.get("rollout_correction").get("loss_type", "ppo_clip")
        if mode in ("vanilla", "ppo_clip"):
            return True
        self._notes.absent("clipfrac", f"the loss {mode!r} does not clip tokens as PPO does.")
        return False


def _labelled(stats: Stats, data: Any) -> Stats:
    return stats.label({"data_source": data.get_non_tensor("data_source", None)})
