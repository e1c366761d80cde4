"""The console logs of prime-rl and NeMo-RL, which print labels in place of metric names."""

import pytest

from rlvitals.errors import SetupError
from rlvitals_service.importers import formats
from rlvitals_service.importers.following.stretches import Context, StretchReader
from rlvitals_service.importers.following.text_tail import Line


@pytest.fixture
def stored(tmp_path):
    def read(text):
        (tmp_path / "log").write_text(text, encoding="utf-8")
        found = {}
        for _, push in formats.read(tmp_path / "log"):
            for name, stat in push.records[0].stats.items():
                series = found.setdefault(f"{push.role}:{name}".removeprefix("trainer:"), {})
                series[push.records[0].step] = stat.sum
        return found

    return read


@pytest.mark.parametrize("colon", ["", ":"])
def test_prime_rls_trainer_and_orchestrator(stored, colon):
    found = stored(
        "10:00:01 DEBUG Micro Step 1/4 | Loss 9.0 | Entropy 9.0\n"
        "10:00:02 SUCCESS Step 7 | 1m 5s | Reward~ 0.7500 | Trainable 3/4 (75.0%) | "
        "Max Off-Policy~ 2 | Truncation~ 12.5%\n"
        "10:00:03 SUCCESS Step 7 | 3.2s | Entropy~ 0.2500 | Mismatch KL~ 0.0006 | "
        "Grad. Norm~ 2.0000 | LR~ 1.00e-06 | Throughput~ 1.2k tokens/s\n".replace("~", colon)
    )
    expected = {"reward": 0.75, "truncated_fraction": 0.125, "entropy": 0.25, "k3": 0.0006}
    expected |= {"grad_norm": 2, "lr": 1e-6, "max_off-policy": 2}
    expected |= {"truncation": 0.125, "mismatch_kl": 0.0006}
    assert found == {name: {7: value} for name, value in expected.items()}


def test_a_scripts_step_lines(stored, caplog):
    found = stored(
        "[Step\u00a01/9] | avg_reward=-0.5\n[Eval] step 1 | reward=0.25\n"
        "Step 2/9 | loss=3 | avg_reward=0.1"
    )
    assert (found["reward"], found["eval:reward"]) == ({1: -0.5}, {1: 0.25})
    assert found["loss"] == {2: 3}
    assert "line 3 has no line end" in caplog.text


def test_an_empty_log_is_called_empty(stored):
    with pytest.raises(SetupError, match="is empty"):
        stored("\n")


@pytest.mark.parametrize("line", ["Epoch 2 | Step 1 | loss 0.5", "Step 1 | apples 3 | pears 4"])
def test_other_counters_and_responses_are_not_steps(stored, line):
    with pytest.raises(SetupError, match="any other format"):
        stored(line + "\n")


def test_a_step_line_in_a_cell_is_only_text(stored):
    assert stored('{"step": 3, "a": 1, "b": "So Step 1 | loss 5 | x"}\n') == {"a": {3: 1}}


def banner(text):
    return f"\n{'=' * 25} {text} {'=' * 25}\n"


def nemo_step(step, reward):
    return banner(f"Step {step}/3") + (
        "\n📊 Training Results:\n  • Loss: 0.0100\n(Worker pid=1) other output\n"
        f"  • Generation KL Error: 0.0010\n  • Avg Reward: {reward}\n"
        "  • Mean Generation Length: 201.5000\n\n⏱️  Timing:\n  • Total step time: 35.70s\n"
    )


def test_nemo_rl_counts_on_across_epochs(stored):
    found = stored(
        banner("Epoch 1/2")
        + nemo_step(1, 0.1)
        + nemo_step(2, 0.2)  # With dynamic sampling, an epoch ends before its total.
        + banner("Epoch 2/2")
        + nemo_step(1, 0.3)
        + "▶ Starting validation at step 3...\n\n📊 Validation Results:\n    • Accuracy: 0.1250\n\n"
    )
    assert found["reward"] == {1: 0.1, 2: 0.2, 3: 0.3}
    assert (found["k3"][3], found["response_length"][3]) == (0.001, 201.5)
    assert found["eval:reward"] == {3: 0.125}


def test_nemo_rl_resumes_in_a_later_epoch_and_is_killed(stored, caplog):
    text = banner("Epoch 3/4") + nemo_step(2, 0.5) + nemo_step(3, 0.75).partition("5\n")[0]
    assert stored(text)["reward"] == {8: 0.5}
    assert "cut off" in caplog.text


@pytest.mark.parametrize("size", [1, 7, 100])
def test_a_growing_log_of_nemo_rl_keeps_its_epoch(tmp_path, size):
    text = "".join(
        banner(f"Epoch {epoch + 1}/3") + "".join(nemo_step(s, 6 * epoch + s) for s in range(1, 7))
        for epoch in range(3)
    )
    lines = [Line(*each) for each in enumerate(text.splitlines(keepends=True), 1)]
    reader, found = StretchReader(tmp_path / "log", Context()), []
    for start in range(0, len(lines), size):
        rows = getattr(reader.read(lines[start : start + size]), "rows", [])
        found += [(row.step, row.values["train/reward"]) for row in rows]
    assert found == [(step, step) for step in range(1, 19)]
