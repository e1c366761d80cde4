"""Names that are also stored under a catalog name, the same live and imported."""

import json

import pytest

from rlvitals import dialects
from rlvitals.errors import SetupError
from rlvitals.integrations.own_log import read_log
from rlvitals_service.importers import comparing, contents, formats

# A name in a log, the role and name that the first release gave it, and those of its copy.
NAMES = {
    "trl": [
        ("completions/mean_length", "trainer:response_length", None),
        ("grad_norm", "trainer:trl/grad_norm", "trainer:grad_norm"),
        ("learning_rate", "trainer:trl/learning_rate", "trainer:lr"),
        (
            "rewards/org/judge/mean",
            "trainer:trl/rewards/org/judge/mean",
            "trainer:reward/org/judge",
        ),
        ("rewards/Format", "trainer:trl/rewards/Format", "trainer:reward/Format"),
        ("rewards/Format/std", "trainer:trl/rewards/Format/std", None),
        ("rewards/rejected", "trainer:trl/rewards/rejected", None),
        ("eval_reward", "eval:reward", None),
        ("eval_rewards/exact/mean", "eval:trl/rewards/exact/mean", "eval:reward/exact"),
    ],
    "verl": [
        ("actor/entropy", "trainer:entropy", None),
        ("actor/grad_norm", "trainer:verl/actor/grad_norm", "trainer:grad_norm"),
        ("critic/grad_norm", "trainer:verl/critic/grad_norm", None),
        ("actor/lr", "trainer:verl/actor/lr", "trainer:lr"),
        ("val-core/a/B/acc/mean@4", "eval:verl/val-core/a/B/acc/mean@4", "eval:reward/a/B"),
        ("val-core/a/B/acc/best@4/mean", "eval:verl/val-core/a/B/acc/best@4/mean", None),
        ("val/test_score/nq", "eval:verl/val/test_score/nq", "eval:reward/nq"),
    ],
    "slime": [
        ("train/grad_norm", "trainer:train/grad_norm", "trainer:grad_norm"),
        ("train/lr-pg_0", "trainer:train/lr-pg_0", "trainer:lr"),
        ("eval/aime", "eval:aime", "eval:reward/aime"),
        ("eval/aime-truncated_ratio", "eval:aime-truncated_ratio", None),
    ],
    "areal": [
        ("ppo_actor/update/lr", "trainer:ppo_actor/update/lr", "trainer:lr"),
        ("rollout/format_reward", "trainer:rollout/format_reward", "trainer:reward/format"),
        ("eval-rollout/reward", "trainer:eval-rollout/reward", "eval:reward"),
    ],
    "plain": [
        ("Grad Norm", "trainer:grad norm", "trainer:grad_norm"),
        ("learning_rate", "trainer:learning_rate", None),  # The column `lr` keeps its place.
        ("lr", "trainer:lr", None),
    ],
}


def write(path, trainer, steps, offset=0):
    row = {name: offset + index + 0.5 for index, (name, *_) in enumerate(NAMES[trainer])}
    path.write_text("".join(json.dumps({"step": step} | row) + "\n" for step in range(steps)))
    return row


@pytest.mark.parametrize("trainer", NAMES)
def test_a_copy_joins_the_released_name(tmp_path, trainer):
    row = write(tmp_path / "log.jsonl", trainer, steps=1)
    found = {
        f"{push.role}:{name}": stat.sum
        for _, push in formats.read(tmp_path / "log.jsonl", None)
        for name, stat in push.records[0].stats.items()
    }
    assert found == {each: row[name] for name, *stored in NAMES[trainer] for each in stored if each}

    live = read_log(trainer, getattr(dialects, trainer.upper()), row)
    evaluation = {name: value for name, value in found.items() if name.startswith("eval:")}
    assert {f"eval:{name}": value for name, value in live.evaluation.items()} == evaluation


@pytest.mark.parametrize("trainer", NAMES)
@pytest.mark.parametrize("steps", [2, 3, 4], ids=["shorter", "same", "grown"])
def test_a_log_that_was_imported_without_copies_is_the_same_run(tmp_path, trainer, steps):
    path = tmp_path / "log.jsonl"
    write(path, trainer, steps=3)
    copies = {copy for *_, copy in NAMES[trainer] if copy}
    stored = [push for _, push in formats.read(path, None)]
    for push in stored:
        stats = push.records[0].stats
        for name in [name for name in stats if f"{push.role}:{name}" in copies]:
            del stats[name]

    write(path, trainer, steps)
    wanted = comparing.missing(contents.read_runs(path)[0], stored)
    assert {f"{s.role}:{name}" for s, r in wanted if r.step == 1 for name in r.stats} == copies
    write(path, trainer, steps, offset=100)
    with pytest.raises(SetupError, match="different run"):
        comparing.missing(contents.read_runs(path)[0], stored)
