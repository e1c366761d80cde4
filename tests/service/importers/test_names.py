"""Trainers' names as the manual lists them, the user's own, and which the rules watch."""

import json
import re
from pathlib import Path

import pytest
import typer

from rlvitals import catalog, dialects
from rlvitals.errors import SetupError
from rlvitals.integrations.own_log import read_log
from rlvitals_service.alerts.coverage import coverage
from rlvitals_service.cli.backtest import backtest
from rlvitals_service.cli.importing import import_file
from rlvitals_service.importers import comparing, contents, formats
from rlvitals_service.importers.name_map import NameMap

MANUAL = (Path(__file__).parents[3] / "docs/names.md").read_text().replace("NAME", "x")
TABLES = {
    section.split("\n")[0]: [
        (ours, re.findall(r"`(.+?)`(\*?)", theirs), note.strip().startswith("1 less"))
        for ours, theirs, note in re.findall(r"^\| `(.+?)` \|(.+?)\|(.*)\|$", section, re.M)
    ]
    for section in MANUAL.split("\n## ")[1:]
}


@pytest.fixture
def write(tmp_path):
    def write(*rows):
        path = tmp_path / "log.jsonl"
        path.write_text("".join(json.dumps({"step": 1} | row) + "\n" for row in rows))
        return path

    return write


def stored(path, *mapped):
    return {
        f"{push.role}:{name}".removeprefix("trainer:"): stat.sum
        for _, push in formats.read(path, None, NameMap.parse(mapped))
        for name, stat in push.records[0].stats.items()
    }


@pytest.mark.parametrize("skipped", [0, 1, 2])
@pytest.mark.parametrize("trainer", TABLES)
def test_each_metric_comes_from_the_first_of_its_documented_names(write, trainer, skipped):
    logged, expected = {}, {}
    for ours, theirs, is_opposite in TABLES[trainer]:
        present = theirs[min(skipped, len(theirs) - 1) :]
        for name, _ in present:
            logged[name] = (len(logged) + 1) / 256
        first, is_renamed = present[0]
        expected[ours] = 1 - logged[first] if is_opposite else logged[first]
        if not is_renamed:
            expected[first] = logged[first]
    # A row for each value, the last first, as TensorBoard might give them.
    found = stored(write(*({name: value} for name, value in reversed(logged.items()))))
    for name, value in expected.items():
        if name in logged and name not in catalog.METRICS:  # It is kept, perhaps with a prefix.
            assert [n for n in found if n.endswith(name.split("/")[-1]) and found[n] == value]
        else:
            assert found[name] == value
    assert {n for n in found if n in catalog.METRICS} == {
        e for e in expected if e in catalog.METRICS
    }


@pytest.mark.parametrize(
    ("logged", "absent"),
    [
        ({"optim/kl_sample_train_v2": 0.1}, "k3"),
        ({"train/vllm_kl": 0.1}, "k3"),
        ({"train/token_mult_prob_error": 1.02}, "abs_log_ratio"),
        ({"train/pg_clipfrac": 0.1, "train/entropy_loss": 0.0}, "entropy"),
        ({"train/agg/all/a/reward/mean": 0.1, "train/agg/all/b/reward/mean": 0.9}, "reward"),
        ({"train/entropy_loss": 0.001}, "entropy"),  # From no known trainer, it may be weighted.
    ],
)
def test_another_quantity_is_not_taken_for_a_metric(write, logged, absent):
    assert absent not in stored(write(logged))


@pytest.mark.parametrize("name", ["critic/score/mean", "completions/mean_length"])
@pytest.mark.parametrize("separator", "_.")
def test_a_script_may_have_replaced_the_slashes(write, name, separator):
    metric = "reward" if "score" in name else "response_length"
    name = name.replace("/", separator)
    assert stored(write({name: 0.5})) == {name: 0.5, metric: 0.5}


def test_a_newer_table_or_metric_renames_nothing(write):
    found = stored(write({"train/completion_length": 9, "train/staleness": 2}))
    assert found == {
        **{"train/completion_length": 9, "response_length": 9},
        **{"train/staleness": 2, "staleness": 2},
    }
    # The first release had 29. Any later metric has to be listed as formerly custom.
    assert len(set(catalog.METRICS) - set(catalog.FORMERLY_CUSTOM)) == 29


def test_a_live_log_has_the_names_of_an_import_but_joins_no_pooled_metric(write):
    logged = {"completions/mean_length": 9, "entropy/mean": 0.5, "grad_norm": 2, "eval_reward": 1}
    live, imported = read_log("trl", dialects.SWIFT, logged), stored(write(logged))
    assert live.equivalents == {n: v for n, v in imported.items() if n in catalog.METRICS}
    assert (live.copies, live.evaluation) == ({"grad_norm": 2}, {"reward": imported["eval:reward"]})


def test_users_map_their_own_names(write):
    logged = {"Score (a=b)": 0.5, "train/kept": 0.75, "test": 0.125, "train/gen_kl_error": 2}
    mapped = ("score (a=b)=reward", "kept=1-rejection_fraction", "test=eval:reward/a\\1")
    assert stored(write(logged), *mapped, "gen_kl_error=k2") == {
        **{name.lower(): value for name, value in logged.items()},
        **{"reward": 0.5, "rejection_fraction": 0.25, "eval:reward/a\\1": 0.125, "k2": 2},
    }


@pytest.mark.parametrize(
    ("mapped", "message"),
    [
        (["score"], "must read THEIRS=OURS"),
        (["score=rewrad"], "Did you mean reward"),
        (["scor=reward"], "Did you mean score"),
        (["score=k3", "entropy=1-k3"], "clashes with 'score=k3'"),
        (["score=entropy"], "already gives that metric"),
    ],
)
def test_a_wrong_mapping_is_refused(write, mapped, message):
    with pytest.raises(SetupError, match=message):
        stored(write({"score": 1, "entropy": 2}), *mapped)


def test_a_shorter_log_with_a_new_mapping_is_the_same_run(write):
    rows = [{"step": step, "kept": 0.9} for step in range(3)]
    before = [push for _, push in formats.read(write(*rows))]
    name_map = NameMap.parse(["kept=1-rejection_fraction"])
    [run] = contents.read_runs(write(*rows[:2]), name_map=name_map)
    added = [list(record.stats) for _, record in comparing.missing(run, before)]
    assert added == [["rejection_fraction"]] * 2


def test_only_names_that_a_rule_judges_are_watched():
    found = coverage({"trainer": ["k2", "k1", "lr", "reward/a"], "eval": ["accuracy", "loss"]})
    assert found.watched == {"trainer": ["k2", "reward/a"], "eval": ["accuracy"]}


def test_backtest_passes_a_file_only_if_it_watched_something(write, tmp_path, capsys):
    path = write(*({"step": step, "score": 0.5, "loss": 1} for step in range(3)))
    with pytest.raises(SetupError, match=r"names are: loss, score\. .* --map"):
        backtest(str(path))
    assert "alerts: 0" not in capsys.readouterr().out
    backtest(str(path), mapped=["score=reward"])
    assert "The rules watch, in trainer: reward\n" in capsys.readouterr().out
    (tmp_path / "own.toml").write_text('[alerts.rules.own]\nmetric = "loss"\nabove = 2\n')
    backtest(str(path), tmp_path / "own.toml")
    assert "The rules watch, in trainer: loss\n" in capsys.readouterr().out


def test_a_nan_fails_a_backtest_that_watched_nothing(write, capsys):
    with pytest.raises(typer.Exit):
        backtest(str(write({"loss": 1}, {"step": 2, "loss": float("nan")})))
    out, err = capsys.readouterr()
    assert "nonfinite" in out
    assert "No rule watches" in err


def test_import_warns_of_a_file_in_which_nothing_is_watched(write, capsys):
    import_file(write({"loss": 1}), dry_run=True, as_json=True)
    out, err = capsys.readouterr()
    assert json.loads(out)["runs"][0]["watched"] == {}
    assert "No rule watches any name in 'log'" in err
