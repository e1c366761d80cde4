"""Each format, read without a sidecar."""

import gzip
import json
import random
import sys
import tracemalloc
import unicodedata
from pathlib import Path

import pytest
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

from rlvitals.errors import SetupError
from rlvitals_service.importers import comparing, contents, spilling, upload

SAMPLES = Path(__file__).parent / "samples"
TEXTS = sorted(path.name for path in SAMPLES.iterdir())


def values(path, run=None):
    """Means by `role:metric`, or `role#attempt:metric` after a resume, and by step."""
    found = {}
    for _, checked in contents.read_checked(path):
        push = checked.push
        where = f"{push.role}#{push.attempt}".removesuffix("#0")
        for record, readings in zip(push.records, checked.readings, strict=True):
            for name, summary in readings.stats.items() if run in (None, push.run) else ():
                found.setdefault(f"{where}:{name}", {})[record.step] = summary.mean
    return found


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_a_verl_log():
    assert values(SAMPLES / "verl.txt") == {
        "eval:reward/gsm8k": {0: 0.25, 3: 0.5},
        "trainer:lr": {1: 1e-06, 2: 1e-06, 3: 1e-06},
        "eval:verl/val-core/gsm8k/reward/mean@1": {0: 0.25, 3: 0.5},
        "trainer:clipfrac": {1: 0.01, 2: 0.02, 3: 0.03},
        "trainer:reward": {1: -0.5, 2: None, 3: 1},
        "trainer:verl/actor/lr": {1: 1e-6, 2: 1e-6, 3: 1e-6},
        "trainer:verl/timing_s/step": {1: 12.5, 2: 13.5, 3: 14},
        "trainer:seconds/step": {1: 12.5, 2: 13.5, 3: 14},
    }


def test_a_trainer_state(tmp_path):
    path = tmp_path / "qwen" / "checkpoint-20" / "trainer_state.json"
    path.parent.mkdir(parents=True)
    path.write_bytes((SAMPLES / path.name).read_bytes())
    assert values(path, "qwen") == {
        "trainer:clipfrac": {10: 0.01, 20: 0.02},
        "trainer:reward": {10: 0.25, 20: 0.5},
        "trainer:trl/kl": {10: 0.002},
        "trainer:trl/epoch": {10: 0.5, 20: 1},
        "trainer:trl/train_runtime": {20: 81.5},
        "eval:reward": {15: 0.375},
        "eval:trl/runtime": {15: 3.5},
    }


def test_a_wandb_chart_of_two_runs():
    path = SAMPLES / "wandb.csv"
    assert values(path, "a - b") == {"trainer:reward": {1: 0.25, 2: 0.75}}
    assert values(path, "c") == {"trainer:reward": {1: 0.5}}
    assert [len(run.entries) for run in contents.read_runs(path, "c")] == [1]
    with pytest.raises(SetupError, match="holds 2 runs: 'a - b', 'c'"):
        contents.read_runs(path, "d")


def test_an_added_column_or_another_case_changes_no_name(saved):
    chart = saved("Step,a - LOSS,a - LOSS__MIN,Comment\n1,2,2,good\n")
    assert values(chart, "a") == {"trainer:loss": {1: 2}}


@pytest.mark.parametrize(
    ("header", "warned"),
    [
        ("a - loss,a - loss__MIN,a - loss__MAX", False),
        ("A   Loss,A   Loss Min,A   Loss Max", True),
        ("a...loss,a...loss__MIN,a...loss__MAX", True),
    ],
)
def test_a_chart_whose_header_was_rewritten_is_pointed_out(saved, caplog, header, warned):
    assert values(saved(f"Step,{header}\n1,2,2,2\n2,3,3,3\n"))
    assert ("looks like a column of a W&B chart" in caplog.text) == warned


def test_a_table_with_real_extremes_is_no_chart(saved, caplog):
    table = saved("step,Response Length,Response Length Min,Response Length Max\n1,2,1,4\n")
    assert values(table) == {
        "trainer:response_length": {1: 2},
        "trainer:response length min": {1: 1},
        "trainer:response length max": {1: 4},
    }
    assert caplog.text == ""


@pytest.mark.parametrize(
    "text",
    [
        "run,step,metric,value\nété,1,durée,1\n|été,2,durée,2\n",
        "run,step,metric,count,sum\nété,1,durée,1,1\n|été,2,durée,1,2\n",
        '{"run": "été", "step": 1, "durée": 1}\n|{"run": "été", "step": 2, "durée": 2}\n',
        "|step,été - durée,b - c\n1,1,1\n2,2,2\n",
    ],
)
def test_accents_stored_as_separate_characters_make_no_other_name(saved, text):
    typed, stored = text.split("|")
    path = saved(typed + unicodedata.normalize("NFD", stored))
    assert values(path, "été") == {"trainer:durée": {1: 1, 2: 2}}
    assert [run.name for run in contents.read_runs(path, unicodedata.normalize("NFD", "été"))] == [
        "été"
    ]


def test_pushes_keep_their_names_exactly(saved):
    push = '{"run": "e\u0301", "records": [{"step": 1, "stats": {"a\u0301": 1}}]}\n'
    assert values(saved(push), "e\u0301") == {"trainer:a\u0301": {1: 1}}


def test_pushes_in_a_list(saved):
    pushes = ",".join((SAMPLES / "pushes.jsonl").read_text().splitlines())
    [run] = contents.read_runs(saved(f"[{pushes}]"))
    assert [(s.rank, record.stats["k3"].sum) for s, record in run.entries] == [(0, 4), (1, 6)]


def test_json_rows(saved):
    assert values(SAMPLES / "rows.jsonl") == {
        "trainer:reward": {1: 0.25, 3: 0.75},
        "trainer:time/generate": {1: 2.5, 2: 3.5},
        "eval:reward": {3: 0.5},
    }
    verl = saved('{"step": 4, "data": {"rollout_corr/k3_kl": 0.5}}\n')
    assert values(verl) == {"trainer:k3": {4: 0.5}}


def test_our_csv_keeps_its_counts_and_names():
    [run] = contents.read_runs(SAMPLES / "export.csv")
    stats = [record.stats["k3"] for source, record in run.entries if source.role == "trainer"]
    assert [(s.count, s.sum, s.m2, s.nonfinite) for s in stats] == [
        (4, 2, 1, 0),
        (2000, 5, None, 3),
    ]
    assert (run.name, run.roles["trainer"].unpooled, run.roles["driver"].unpooled) == (
        "=r",
        set(),
        {"-x"},
    )


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: f"Résumé of the run\n\n{text}\n\n".encode("cp1252"),
        lambda text: f"```\n{text}```\n".encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_how_a_file_was_saved_changes_nothing(saved, name, save):
    assert values(saved(save((SAMPLES / name).read_text()))) == values(SAMPLES / name)


@pytest.mark.parametrize(
    "text",
    [
        "step,reward\n1,0.25\n1000,1234.5\n",
        "sep=;\nSTEP;Reward\n1;0,25\n1.000;1.234,5\n",
        "Reward by step,\n,\n Step , REWARD ,\n1, 25%,\n,,\nStep,REWARD,\n1000.0, 1 234.5,\n",
        'global step\treward\n"1,000"\t1,234.5\n1\t2.5E-1\n',
        "Step,train/global_step,train/reward\n5,1,0.25\n6,2,N/A\n9,1000,1234.5\n",
        "metric,step,value\nreward,1,0.25\nreward,1000,1234.5\n",
        '[{"Step": "1", "reward": "0.25"},\n {"Step": 1000, "reward": 1234.5}]',
    ],
)
def test_spellings_of_one_table(saved, text):
    assert values(saved(text)) == {"trainer:reward": {1: 0.25, 1000: 1234.5}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step\ta\n1\t1,234\n", "line 2: in 'a', '1,234' could be"),
        ("step;a\n1;1.234\n", "line 2: in 'a', '1.234' could be"),
        ("step,a\n1,0,5\n", "line 2: it has 3 cells"),
        ("step,a,b\n1,5\n2,3,4\n", "line 2: it has 2 cells"),
        ('step,a,b\n1,5,"x\n2,3,y\n', "line 2: a quotation mark"),
        ("step,a\n1,1\n2,#DIV/0!\n", "line 3: 'a' is '#DIV/0!'"),
        ("step,a\n1.5,1\n", "line 2: 'step' is 1.5"),
        ("step,a\n,1\n", "line 2: 'step' is empty"),
        ("step,a,a\n1,1,2\n", "line 1: two columns are 'a'"),
        ("step,Reward,reward\n1,1,2\n", "line 2: 'reward' and another name"),
        ("step,a\n1,1\n1,2\n", "line 3: step 1 already has another value"),
        ("step,a\n1,1\n3,2\n2,3\n", "line 4: the step goes back to 2"),
        ('{"step": 1, "a": 1}\n{"step": 2,\n{"step": 3}\n', "line 2: it is not JSON"),
        ('[\n{"step": 1, "a": 1},\n{"step": 2, a},\n{"step": 3', "line 3: it is not JSON"),
        ('{"loss": 1}\n', "no column holds the step"),
        ("step:1 - a:1\nstep:2 - a:1step:3 - a:2\n", "line 2: 'a:1step:3' is not"),
        ("step,a\n", "holds no values"),
        ("", "is empty"),
        ("Loading the model\n", "is not a verl log"),
    ],
)
def test_what_is_ambiguous_names_the_line_and_the_cause(saved, text, message):
    with pytest.raises(SetupError, match=message):
        values(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "step,a,b\n1,1,2\n2,3",
        'step,a,b\n1,1,2\n2,3,"4',
        '\n{"step": 1, "a": 1, "b": 2}\n{"step": 2, "a": 3',
        '[\n{"step": 1, "a": 1, "b": 2},\n{"step": 2, "a": 3',
        '{"epoch": 1, "log_history": [\n{"step": 1, "a": 1, "b": 2},\n{"step": 2, "a',
        '{"log_history": [\n{"step": 1, "a": 1, "b": 2}],\n"max_steps": 1',
        "\nstep:1 - a:1 - b:2\nstep:2 - a:3",
        "\nstep:1 - a:1 - b:2\nstep:2 - a:3 - b:np.float64(4",
    ],
)
def test_a_cut_off_last_line_is_reported_and_the_rest_kept(saved, caplog, text):
    assert list(values(saved(text)).values()) == [{1: 1}, {1: 2}]
    assert "line 3 is cut off" in caplog.text


def test_a_step_that_goes_back_is_a_resume(saved):
    log = "".join(
        f"step:{s} - a:{v}\n" for s, v in [(1, 1), (2, 2), (2, 2), (3, 3), (2, 4), (2, 5)]
    )
    assert values(saved(log)) == {
        "trainer:verl/a": {1: 1, 2: 2, 3: 3},
        "trainer#1:verl/a": {2: 4},
        "trainer#2:verl/a": {2: 5},
    }
    by_metric = "step,metric,value\n1,a,1\n2,a,2\n1,b,3\n2,b,4\n"
    assert values(saved(by_metric)) == {"trainer:a": {1: 1, 2: 2}, "trainer:b": {1: 3, 2: 4}}


def write_events(folder):
    with SummaryWriter(folder) as writer:
        writer.add_text("args", "{}")
        for step in (1, 2, 3):
            writer.add_scalar("train/clip_ratio/region_mean", step / 8, step)
        writer.add_scalar("eval/reward", 0.5, 3, new_style=True)
    [file] = folder.iterdir()
    return file


def test_tensorboard_events(tmp_path, caplog, monkeypatch):
    file = write_events(tmp_path / "a")
    expected = {"trainer:clipfrac": {1: 0.125, 2: 0.25, 3: 0.375}, "eval:reward": {3: 0.5}}
    other = Writer(str(tmp_path / "b"))
    other.add_scalar("loss", 2.5, 7)
    other.close()
    assert values(file) == values(tmp_path / "a") == values(tmp_path, "a") == expected
    assert values(tmp_path, "b") == {"trainer:loss": {7: 2.5}}
    whole = file.read_bytes()
    file.write_bytes(whole[:-3])
    assert values(file) == {"trainer:clipfrac": expected["trainer:clipfrac"]}
    assert "event 6 is cut off" in caplog.text
    file.write_bytes(whole.replace(b"region", b"REGION", 1))
    with pytest.raises(SetupError, match="event 3: it is damaged"):
        values(file)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(SetupError, match="pip install tensorboard"):
        values(file)


def test_any_input_gives_data_or_a_setup_error(saved, tmp_path):
    rng = random.Random(0)
    seeds = [(SAMPLES / name).read_bytes() for name in TEXTS]
    seeds += [write_events(tmp_path / "events").read_bytes(), gzip.compress(seeds[0], mtime=0)]
    words = [b"1e999", b"9" * 5000, b"[" * 3000, b"\\ud800", b"null", b" - ", b"\xff\xfe", b"NaN"]
    words += [bytes([byte]) for byte in b'\0\n\r",;:{}[]-.%\xe9']
    outcomes = []
    for _ in range(1000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 0, 1, 5, 40, 9999])] = rng.choice([b"", *words])
        try:
            runs = contents.read_runs(saved(bytes(data)))
        except SetupError:
            outcomes.append(False)
        else:
            outcomes.append(True)
            assert all(list(upload.batches(run, comparing.missing(run, []))) for run in runs)
    assert 100 < sum(outcomes) < 900


@pytest.mark.parametrize("kind", ["console", "jsonl", "csv"])
def test_a_files_values_are_not_held_in_memory(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(spilling, "_BYTES_IN_MEMORY", 1)
    names = [f"metric{n}" for n in range(40)]
    lines = {
        "console": lambda n: " - ".join([f"step:{n}", *(f"{name}:{n}.5" for name in names)]),
        "jsonl": lambda n: json.dumps({"step": n, **dict.fromkeys(names, n + 0.5)}),
        "csv": lambda n: ",".join([str(n), *[f"{n}.5"] * 40] if n else ["step", *names]),
    }

    def peak(steps):
        path = tmp_path / "log"
        path.write_text("".join(lines[kind](n) + "\n" for n in range(steps + 1)))
        tracemalloc.start()
        try:
            [run] = contents.read_runs(path)
            assert comparing.missing(run, [])[-1][1].step == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # Fills the caches.
    # A Python float alone takes 24 bytes.
    assert peak(220) - peak(120) < 100 * len(names) * 24
