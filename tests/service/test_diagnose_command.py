"""`rlvitals diagnose`, on files and on a real sidecar."""

import gzip
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import rlvitals as rv
from rlvitals_service import cli
from tests.support.needs import eventually

RESPONSES, LENGTH, PROMPT = 16, 60, 5


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def batch(temperature=1.0, noise=0.01):
    """Tokens really drawn from a sampler whose logits are the trainer's, scaled and disturbed."""
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((RESPONSES, LENGTH, 40))
    trainer = log_softmax(logits)
    sampler = log_softmax((logits + noise * rng.standard_normal(logits.shape)) / temperature)
    tokens = (sampler + rng.gumbel(size=logits.shape)).argmax(-1, keepdims=True)
    return {
        "logp": np.take_along_axis(trainer, tokens, -1)[..., 0],
        "rollout_logp": np.take_along_axis(sampler, tokens, -1)[..., 0],
        "mask": np.ones((RESPONSES, LENGTH), bool),
        "entropy": -(np.exp(trainer) * trainer).sum(-1),
        "tokens": tokens[..., 0],
    }


def rows(arrays):
    return [{name: each[i].tolist() for name, each in arrays.items()} for i in range(RESPONSES)]


def lines(values):
    return "".join(json.dumps(each) + "\n" for each in values)


def whole_sequences(arrays):
    """With a prompt before each response and padding after it, where the sampler gave nothing."""
    padded = {name: np.pad(each, ((0, 0), (PROMPT, 3))) for name, each in arrays.items()}
    padded["logp"][~padded["mask"]] = -7
    return rows(padded)


def nemo_rl(arrays):
    """Each line is a micro-batch of one, so every value but `idx` is in a list."""
    return lines(
        {
            "content": [["What is 2+2?", "\x1b[2J4"]],
            "rewards": [1.0],
            "input_lengths": [PROMPT + LENGTH],
            "token_ids": [row["tokens"]],
            "token_loss_mask": [[int(each) for each in row["mask"]]],
            "sample_loss_mask": [1.0],
            "generation_logprobs": [row["rollout_logp"]],
            "prev_logprobs": [row["logp"]],
            "idx": index,
        }
        for index, row in enumerate(whole_sequences(arrays))
    )


def prime_rl(arrays):
    return lines(
        {
            "rank": 0,
            "env_name": "math",
            "token_ids": row["tokens"],
            "loss_mask": row["mask"],
            "rewards": [None] * len(row["mask"]),
            "inference_logprobs": [None, *row["rollout_logp"][1:]],
            "trainer_logprobs": row["logp"],
            "entropy": row["entropy"],
        }
        for row in whole_sequences(arrays)
    )


def save_as_verl(path, arrays):
    np.savez_compressed(
        path,
        old_log_probs=arrays["logp"],
        log_probs=arrays["logp"] - 1,
        rollout_log_probs=arrays["rollout_logp"],
        response_mask=arrays["mask"],
        responses=arrays["tokens"],
    )


def save_as_trl(path, arrays):
    wide = {name: np.insert(each, [9] * 6, 0, axis=1) for name, each in arrays.items()}
    np.savez(
        path,
        old_per_token_logps=np.where(wide["mask"], wide["logp"], -9),
        sampling_per_token_logps=wide["rollout_logp"],
        completion_mask=np.ones_like(wide["mask"]),
        tool_mask=wide["mask"],
    )


def save_packed(path, arrays):
    flat = {name: each.ravel() for name, each in arrays.items()}
    np.savez(path, **flat, cu_seqlens=np.arange(RESPONSES + 1) * LENGTH)


WRITERS = {
    "own.npz": lambda path, arrays: np.savez(path, **arrays),
    "verl.npz": save_as_verl,
    "trl.npz": save_as_trl,
    "packed.npz": save_packed,
    "own.jsonl": lambda path, arrays: path.write_text(lines(rows(arrays))),
    "utf16.jsonl": lambda path, arrays: path.write_text(lines(rows(arrays)), "utf-16"),
    "list.json": lambda path, arrays: path.write_text(json.dumps(rows(arrays), indent=1)),
    "train_data_step1.jsonl": lambda path, arrays: path.write_text(nemo_rl(arrays)),
    "rank_0.jsonl": lambda path, arrays: path.write_text(prime_rl(arrays)),
    "nemo.jsonl.gz": lambda path, arrays: path.write_bytes(gzip.compress(nemo_rl(arrays).encode())),
}


@pytest.fixture
def diagnose(monkeypatch, capsys, tmp_path):
    """Runs the command in `tmp_path`, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["rlvitals", "diagnose", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("temperature", "cause"), [(1, "none"), (0.7, "temperature")])
def test_every_format_gives_the_cause_and_the_exact_k3(diagnose, name, temperature, cause):
    arrays = batch(temperature)
    WRITERS[name](Path(name), arrays)
    status, printed = diagnose(name, "--json")
    answer = json.loads(printed)
    x = arrays["logp"] - arrays["rollout_logp"]
    assert (status, answer["cause"]) == (int(cause != "none"), cause)
    assert (answer["sequences"], answer["tokens"]) == (RESPONSES, RESPONSES * LENGTH)
    assert answer["k3"] == pytest.approx(np.mean(np.exp(x) - 1 - x), rel=1e-3)


def test_different_weights_warn_only_past_the_limit_of_k3_and_a_choice_never(diagnose):
    np.savez("weights.npz", **batch(noise=0.3))
    np.savez("cool.npz", **batch(0.7))
    Path("c.toml").write_text(
        '[alerts.rules.k3]\nabove = 0.005\n[alerts.rules.mismatch]\nexpect = ["temperature"]\n'
    )
    status, printed = diagnose("weights.npz")
    assert (status, "Cause: weights" in printed, "no warning" in printed) == (0, True, True)
    assert diagnose("weights.npz", "--config", "c.toml")[0] == 1
    assert diagnose("cool.npz", "--config", "c.toml")[0] == 0


def test_files_are_pooled_and_a_label_stays_plain_text(diagnose):
    for name, arrays in (("good", batch()), ("bad\x1b[2J", batch(0.6))):
        labelled = [row | {"labels": {"sampler": name}} for row in rows(arrays)]
        Path(name[:3]).write_text(lines(labelled))
    status, printed = diagnose("goo", "bad")
    assert (status, "\x1b" in printed) == (1, False)
    assert "with sampler bad" in printed
    assert "16 of 32 responses" in " ".join(printed.split())


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled(diagnose):
    objects = np.array([Marker()] * RESPONSES)
    np.savez("logp.npz", **batch() | {"logp": objects})
    np.savez("prompts.npz", **batch(), prompts=objects, extra=objects)
    Path("batch.pkl").write_bytes(pickle.dumps(Marker()))
    with zipfile.ZipFile("batch.pt", "w") as archive:
        archive.writestr("batch/data.pkl", pickle.dumps(Marker()))
    for name, expected in (("logp.npz", 2), ("prompts.npz", 0), ("batch.pkl", 2), ("batch.pt", 2)):
        status, printed = diagnose(name)
        assert (status, "never" in printed) == (expected, True), printed
    assert not Path("unpickled").exists()


GOOD = {"logp": [-1, -2], "rollout_logp": [-1, -2.1], "mask": [1, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines([GOOD]) + "{oops}\n", "line 2: it is not JSON"),
        (lines([GOOD, [1]]), "line 2: it is not a JSON object"),
        (lines([GOOD, GOOD | {"mask": [1]}]), "line 2: mask has 1 tokens"),
        (lines([GOOD | {"logp": -1}]), "line 1: `logp` is not a list"),
        (lines([GOOD | {"old_log_probs": ["a", "b"]}]), "logp is `old_log_probs`"),
        (lines([GOOD | {"tool_mask": [1, 0, 1]}]), "line 1: tool_mask differs"),
        (lines([{"step": 1, "loss": 2}]), "lacks the trainer's log-probs. Save that as `logp`"),
        (lines([{"logp": [-1]}]), "lacks the sampler's log-probs"),
        (lines([GOOD | {"mask": [0, 0]}]), "no counted token"),
        (lines([{"logp": [], "rollout_logp": []}]), "no counted token"),
        (lines([GOOD | {"logp": [0, 0]}]), "force_on_policy_ratio"),
        ("step,loss\n1,2\n", "neither .npz nor JSON Lines"),
        ("", "neither .npz nor JSON Lines"),
        ("PK\x03\x04cut off", "damaged .npz"),
    ],
)
def test_a_bad_file_gets_its_place_and_its_cause(diagnose, text, message):
    Path("dump").write_text(text)
    status, printed = diagnose("dump")
    assert status == 2
    assert message in printed


def test_what_is_assumed_or_ignored_is_said(diagnose):
    arrays = batch()
    del arrays["mask"]
    np.savez("padded.npz", **arrays)
    Path("ragged.jsonl").write_text(lines(row | {"tokens": ["a"]} for row in rows(arrays)))
    assert "lacks a mask" in diagnose("padded.npz")[1]
    printed = diagnose("ragged.jsonl")[1]
    assert (printed.count("every token was counted"), printed.count("holds text")) == (1, 1)
    assert "are for a stored run" in diagnose("ragged.jsonl", "--from", 3)[1]
    assert "Can't read typo.npz" in diagnose("ragged.jsonl", "typo.npz")[1]


def test_it_needs_no_torch(tmp_path):
    np.savez(tmp_path / "b.npz", **batch())
    code = "import sys; sys.modules['torch'] = None; from rlvitals_service.cli import main; main()"
    command = [sys.executable, "-c", code, "diagnose", tmp_path / "b.npz"]
    assert subprocess.check_output(command, text=True).startswith("Cause: none")


def test_a_run_is_diagnosed_by_role_and_steps(diagnose, sidecar, run, tmp_path):
    reporter = rv.Reporter(run, url=sidecar.url, spool_dir=tmp_path / "spool")
    for step, temperature in enumerate([1, 0.7]):
        reporter.log(step, rv.Rollouts(**batch(temperature)))
        reporter.end_step(step)
    reporter.close()
    eventually(lambda: sidecar.get("/v1/diagnosis", run=run)["responses"] == 2 * RESPONSES)
    of_run = (run, "--url", sidecar.url)
    status, printed = diagnose(*of_run, "--from", 1)
    assert (status, printed.startswith("Role trainer, step 1\nCause: temperature")) == (1, True)
    assert diagnose(*of_run, "--to", 0)[0] == 0
    status, printed = diagnose(*of_run, "--role", "critic")
    assert (status, "Those that have are: trainer" in printed) == (2, True)
    assert "is not a file" in diagnose("typo.npz", "--url", sidecar.url)[1]


def test_the_alert_and_the_api_quote_the_setting_of_the_launch_that_they_judge(sidecar, run):
    for attempt, recorded in ((1, 0.7), (2, 1.0)):
        config = {"sampling": {"temperature": recorded}}
        with rv.Reporter(run, sidecar.url, attempt=attempt, config=config) as reporter:
            assert reporter.flush(60)
            for step in range(4 * attempt, 4 * attempt + 4):
                reporter.log(step, rv.Rollouts(**batch(0.7)))
                reporter.end_step(step)
            assert reporter.flush(60)
        eventually(lambda: sidecar.get("/v1/diagnosis", run=run)["last_step"] == step)  # noqa: B023
        if attempt == 1:
            (alert,) = eventually(lambda: sidecar.alerts(run=run))
            assert "The run's config has `sampling.temperature=0.7`." in alert["message"]
    first, second = (sidecar.get("/v1/diagnosis", run=run, attempt=each) for each in (1, 2))
    assert first["findings"][0]["settings"] == {"sampling.temperature": 0.7}
    assert (
        second["cause"] == "temperature" and "config has" not in second["findings"][0]["evidence"]
    )
