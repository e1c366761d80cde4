"""What trainers really write: console output, ms-swift's log, and TensorBoard's step counters."""

import io
import json
import math

import pytest
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from rlvitals.errors import SetupError
from rlvitals_service.importers import contents, formats
from rlvitals_service.importers.following.stretches import Context, StretchReader
from rlvitals_service.importers.following.text_tail import Line
from rlvitals_service.importers.input_file import InputFile


def logged(path):
    """Each name as the trainer wrote it, with its steps and values in the file's order."""
    file = InputFile(path)
    reader = next(each for each in formats.FORMATS if each.matches(file))
    found = {}
    for row in reader.read(file).rows:
        for name, value in row.values.items():
            found.setdefault(name, []).append((row.step, value))
    return found


def counted(path, metric):
    """The values that count, once each attempt has superseded the steps from its first on."""
    [run] = contents.read_runs(path)
    found, attempt = {}, 0
    for source, record in run.entries:
        if source.attempt != attempt:
            attempt = source.attempt
            found = {step: value for step, value in found.items() if step < record.step}
        if metric in record.stats:
            found[record.step] = record.stats[metric].sum
    return found


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


class Stdout(io.StringIO):
    """Shares a file with stderr, and holds back up to `size` lines, as a buffer does."""

    def __init__(self, file, size):
        super().__init__()
        self.file, self.size, self.held = file, size, ""

    def write(self, text):
        self.held += text
        if self.held.count("\n") >= self.size:
            self.empty()

    def empty(self):
        self.file.write(self.held)
        self.held = ""


@pytest.fixture
def launch(monkeypatch):
    """Prints as the progress callback of Transformers does, through the real tqdm."""

    def run(steps, total, *, every, eval_every=99, buffer=1, killed=False, mininterval=0):
        file = io.StringIO()
        stdout = Stdout(file, buffer)
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", stdout)
            patch.setattr("sys.stderr", file)
            list(tqdm(range(3), desc="Loading checkpoint shards"))
            list(tqdm(range(7)))
            bar = tqdm(total=total, mininterval=mininterval, miniters=1)
            for step in steps:
                bar.update(step - bar.n)
                if step % every == 0:
                    bar.write(str({"loss": 0.5, "reward": step / 100, "epoch": 0.01}))
                if step % eval_every == 0:
                    with tqdm(total=2, leave=False, mininterval=0) as evaluation:
                        evaluation.update(2)
                        bar.write(str({"eval_loss": 0.5, "eval_reward": step / 1000}))
            before_kill = file.getvalue()
            bar.write(str({"train_runtime": 9.5, "train_loss": 0.5, "epoch": 1}))
            bar.close()
            stdout.empty()
        return before_kill + "\n" if killed else file.getvalue()

    return run


@pytest.mark.parametrize("buffer", [1, 2, 3, 100])
@pytest.mark.parametrize("eval_every", [99, 10, 7])
@pytest.mark.parametrize("mininterval", [0, 60])
def test_trl_takes_its_steps_from_the_progress_bar(saved, launch, buffer, eval_every, mininterval):
    text = launch(
        range(1, 31), 30, every=5, eval_every=eval_every, buffer=buffer, mininterval=mininterval
    )
    found = logged(saved(text))
    assert found["reward"] == [(step, step / 100) for step in range(5, 31, 5)]
    evaluated = range(eval_every, 31, eval_every)
    assert found.get("eval_reward", []) == [(step, step / 1000) for step in evaluated]


@pytest.mark.parametrize("total", [30, 40])
def test_trl_loses_its_buffer_when_it_is_killed_and_resumes(saved, launch, total):
    first = launch(range(1, 23), 30, every=5, buffer=3, killed=True)
    second = launch(range(11, 31), total, every=5, buffer=3)
    steps = [5, 10, 15, 15, 20, 25, 30]
    assert logged(saved(first + second))["reward"] == [(step, step / 100) for step in steps]


def test_trl_with_only_the_bar_before_each_dict(saved):
    text = "".join(
        f" {step}%|▏  | {step}/100 [00:05, 5.15s/it]\n{{'loss': '0', 'reward': '{reward}'}}\n"
        for step, reward in [(10, "1.5e-01"), (20, "-2")]
    )
    assert counted(saved(text), "reward") == {10: 0.15, 20: -2}


def test_trl_without_a_bar_is_numbered_with_a_warning(saved, caplog):
    path = saved("Start\n{'loss': 1, 'reward': 2}\n{'loss': 1, 'rew\n{'loss': 1, 'reward': 4}\n")
    assert counted(path, "reward") == {1: 2, 3: 4}
    assert "line 2: no progress bar shows its step" in caplog.text
    assert "line 3 is cut off" in caplog.text


def followed(path):
    """Each reward and its step, as `watch` finds them when the lines come one at a time."""
    reader = StretchReader(path, Context())
    found = [reader.read([Line(*line)]) for line in InputFile(path).numbered_lines()]
    rows = [row for each in found if each for row in each.rows]
    return [(row.step, row.values["reward"]) for row in rows if "reward" in row.values]


@pytest.mark.parametrize("mininterval", [0, 60])
def test_trl_is_followed_at_the_right_steps(saved, launch, mininterval):
    text = launch(range(1, 21), 20, every=2, eval_every=7, mininterval=mininterval)
    assert followed(saved(text)) == [(step, step / 100) for step in range(2, 21, 2)]


def test_trl_without_a_bar_is_never_followed_at_a_wrong_step(saved, caplog):
    found = followed(saved("".join(f"{{'loss': 1, 'reward': {n}}}\n" for n in range(1, 9))))
    assert found[0] == (1, 1)
    assert all(step == reward for step, reward in found)
    assert "line 8 was left out, as no progress bar shows its step" in caplog.text


BOX = "┏━━━┳━━━┓\n┃ Metric ┃ Value ┃\n┡━━━╇━━━┩\n│ a/b │ 0.250000 │\n│ a/c… │ 1 │\n└───┴───┘\n"


@pytest.mark.parametrize(
    "text",
    [
        "(Actor pid=1) [2026-01-01 10:00:00] model.py:9 - step 7: {'a/b': 0.25, 'train/step': 7}\n",
        "(Actor pid=1) rollout 7: {'a/b': tensor(0.25, device='cuda:0')} [repeated 2x]\n",
        "INFO - perf 7: {'a': {'b': np.float64(0.25)}, 'c': [1, 2], 'd': None}\n",
        "INFO ✨ Global step 7: {'a/b': 0.25, 'generated_samples': ['}', 1]}\n",
        "(e pid=1) INFO - Step 7: \n(e pid=1) {'a/b': '0.2500',\n(e pid=1)  'c': 'text'}\n",
        "Train: 7%|▏| 7/100 [00:05]{'a/b': 0.25, 'global_step/max_steps': '7/100'}\n",
        '[INFO] {"a/b": 0.25, "system/step": 7}\n',
        f"  Step 0:\n{BOX.replace('0.25', '9.99')}     Step 7     \n{BOX}",
        "Step 1/9 Train step 7/9 done.\nStats (1/1):\n\n╒═╤═╕\n│ a/b │ 2.5e-01 │  │  │\n╘═╧═╛\n",
    ],
)
def test_other_trainers_console_lines(saved, text):
    noise = "Config:\n{\n  \"step\": 1\n}\n{'model': 'qwen'}\nStep 2: \nAdd the numbers.\n"
    assert logged(saved(noise + text + noise)) == {"a/b": [(7, 0.25)]}


def test_a_broken_dict_costs_only_its_line(saved, caplog):
    path = saved("step 1: {'loss': nan}\nstep 2: {'loss': 1WARNING: x\nstep 3: {'loss': -inf}\n")
    [(first, nan), last] = logged(path)["loss"]
    assert (first, math.isnan(nan), last) == (1, True, (3, -math.inf))
    assert "line 2 is cut off or mixed with other output" in caplog.text


@pytest.mark.parametrize("label", ["", "step 9: "])
@pytest.mark.parametrize(
    "text",
    ['{"step": 3, "a": 1, "b": "NOTE"}\n', 'step,a,b\n3,1,"NOTE"\n', "step\ta\tb\n3\t1\tNOTE\n"],
)
def test_a_dict_in_a_cell_is_only_text(saved, text, label):
    path = saved(text.replace("NOTE", label + "{'loss': 5, 'epoch': 1}"))
    assert logged(path) == {"a": [(3, 1)]}


def test_a_printed_response_does_not_decide_the_format(saved, launch):
    text = "Step 1: {'a/b': 2}\n" + launch([1, 2], 2, every=1)
    assert counted(saved(text), "reward") == {1: 0.01, 2: 0.02}


def test_a_dict_with_its_own_step(saved):
    assert logged(saved("{'loss': 0.5, 'step': 7}\n")) == {"loss": [(7, 0.5)]}


@pytest.mark.parametrize(
    "message",
    [
        "slurmstepd: error: *** JOB 15 ON n1 CANCELLED AT 2026-01-01T10:00:00 ***",
        "[2026-01-01T10:00:00.000] error: *** JOB 15 ON n1 CANCELLED ***",
        "Killed",
    ],
)
def test_a_number_that_runs_into_a_kill_message_is_left_out(saved, caplog, message):
    path = saved(f"step:1 - a:1 - b:25\nstep:2 - a:2 - b:3{message}\nstep:3 - a:3 - b:45\n")
    assert logged(path) == {"a": [(1, 1), (2, 2), (3, 3)], "b": [(1, 25), (3, 45)]}
    assert "line 2 is cut off by a kill message" in caplog.text


def test_ms_swifts_log(saved):
    rows = [
        {"train_dataset": "287±102, size=6994"},
        {"loss": 0.5, "global_step/max_steps": "20/100", "memory(GiB)": 1, "elapsed_time": "6s"},
        {"loss": math.nan, "global_step/max_steps": "25/100", "memory(GiB)": 2},
        {"eval_loss": 0.25, "global_step/max_steps": "25/100", "memory(GiB)": 3},
        {"model_parameter_info": "8M Params", "global_step": 25, "memory": 3, "log_history": []},
    ]
    path = saved("".join(json.dumps(row) + "\n" for row in rows), "job/logging.jsonl")
    assert logged(path).keys() == {"loss", "eval_loss", "memory(GiB)"}
    [run] = contents.read_runs(path)
    nonfinite = {r.step for _, r in run.entries if any(s.nonfinite for s in r.stats.values())}
    assert (run.name, nonfinite, run.roles["eval"].steps) == ("job", {25}, {25})


def write_events(folder, rows):
    with SummaryWriter(folder) as writer:
        for step, values in rows:
            for name, value in values.items():
                writer.add_scalar(name, value, step)


def test_a_tensorboard_folder_is_named_for_its_job(tmp_path):
    for job in ("a", "b"):
        write_events(tmp_path / job / "runs", [(1, {"loss": 1})])
    for path, names in [("a/runs", ["a"]), ("a", ["a"]), (".", ["a", "b"])]:
        assert [run.name for run in contents.read_runs(tmp_path / path)] == names


def test_two_steps_under_one_event_step_both_count(tmp_path):
    rows = [(31, 30), (32, 31), (32, 32)]
    write_events(tmp_path, [(e, {"reward": s, "training/global_step": s}) for e, s in rows])
    assert counted(tmp_path, "reward") == {31: 30, 32: 31, 33: 32}


@pytest.mark.parametrize("launches", [[(0, 13), (10, 15)], [(0, 13), (10, 12), (11, 15)]])
def test_a_resume_by_rollout_keeps_the_updates_before_it(tmp_path, launches):
    rewards, norms = {}, {}
    for launch, (first, end) in enumerate(launches):
        rows = []
        for rollout in range(first, end):
            rewards[rollout] = launch
            rows.append((rollout, {"rollout/raw_reward": launch}))
            for update in range(4 * rollout, 4 * rollout + 4):
                norms[update] = launch
                rows.append((update, {"train/grad_norm": launch}))
        write_events(tmp_path / "new", rows)
        next((tmp_path / "new").iterdir()).rename(tmp_path / f"events.out.tfevents.{launch}")
    assert len(norms) == 60
    assert counted(tmp_path, "grad_norm") == norms
    assert counted(tmp_path, "rollout/raw_reward") == rewards


@pytest.mark.parametrize(
    "text",
    [
        "step\tloss\tgpus\n1\t1.234\t0,1\n2\t1.198\t0,1\n",
        'step,loss,gpus\n1,1.234,"0,1"\n2,1.198,"0,1"\n',
        "step\tmetric\tvalue\n1\tloss\t1.234\n1\tgpus\t0,1\n2\tloss\t1.198\n",
    ],
)
def test_one_column_never_changes_how_another_is_read(saved, text):
    assert logged(saved(text))["loss"] == [(1, 1.234), (2, 1.198)]


def test_another_column_does_not_settle_an_ambiguous_number(saved):
    with pytest.raises(SetupError, match="line 2: in 'tokens', '1,234' could be"):
        logged(saved("step\ttokens\tgpus\n1\t1,234\t0,1\n"))


def test_between_semicolons_a_comma_is_a_decimal_mark_with_a_warning(saved, caplog):
    assert logged(saved("step;a\n1;1,234\n2;1,198\n")) == {"a": [(1, 1.234), (2, 1.198)]}
    assert caplog.text.count("was read as a decimal") == 1
    assert "line 2: in 'a', '1,234'" in caplog.text
