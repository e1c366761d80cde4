import pickle
import random

import msgspec
import numpy as np
import pytest
import torch

from rlvitals import Reporter, Rollouts, wire
from rlvitals.rollouts import packing
from rlvitals.rollouts.repetition import ends_in_loop
from tests.support.syncs import host_syncs

COLUMNS = {
    "logp": [[-1.0, -2.0, -3.0, -4.0, -5.0], [], [-6.0, -7.0]],
    "rollout_logp": [[-1.5, -2.0, -3.0, -4.5, -5.0], [], [-6.0, -7.0]],
    "mask": [[0, 1, 0, 1, 0], [], [1, 1]],
    "tokens": [[9, 4, 4, 9, 5], [], [6, 7]],
}


def padded(rows):
    return [row + [0] * (5 - len(row)) for row in rows]


def tensors(rows):
    return [torch.tensor(row, dtype=torch.float32) for row in rows]


LAYOUTS = {
    "lists": lambda rows: rows,
    "arrays": lambda rows: [np.array(row) for row in rows],
    "padded lists": padded,
    "padded array": lambda rows: np.array(padded(rows)),
    "padded bfloat16": lambda rows: torch.tensor(padded(rows)).bfloat16().requires_grad_(),
    "transposed": lambda rows: torch.tensor(padded(rows)).T.contiguous().T,
    "tensors": tensors,
    "jagged": lambda rows: torch.nested.nested_tensor(tensors(rows), layout=torch.jagged),
    "packed": lambda rows: torch.cat(tensors(rows)),
    "packed row": lambda rows: torch.cat(tensors(rows))[None],
}


def arguments(layout):
    given = {name: LAYOUTS[layout](rows) for name, rows in COLUMNS.items()}
    return given | {
        "cu_seqlens": torch.tensor([0, 5, 5, 7]) if "packed" in layout else None,
        "kept": torch.tensor([0, 1, 1]),
        "lag": 2,
        "rewards": {"format": [torch.tensor(1.0), 0, None], "right": torch.tensor([2, 0, 4])},
        "groups": torch.tensor([[70, 71], [1, 2], [70, 71]]),
        "ids": list(torch.tensor([10, 11, 12])),
        "labels": {"task": np.array(["a", "b", "c"]), "update": 0, "odd": [None, 1, 2.0]},
        "prompts": [[{"role": "user", "content": "Hi"}], "", "Plain"],
    }


def check(batch):
    first, last = batch.responses()
    assert (first.logp.tolist(), first.mask.tolist()) == ([-2, -3, -4], [True, False, True])
    assert first.k3 == pytest.approx((np.exp(0.5) - 1.5) / 2)
    assert (first.tokens.tolist(), last.tokens.tolist()) == ([4, 4, 9], [6, 7])
    assert (first.repeated.tolist(), first.in_prompt.tolist()) == ([0, 1, 0], [0, 0, 1])
    assert (first.kept.tolist(), last.kept.tolist(), last.lag.tolist()) == ([0] * 3, [1, 1], [2, 2])
    assert (first.reward, last.rewards) == (3, {"right": 4})
    assert (first.group, last.group, last.index, last.id) == (0, 0, 2, "12")
    assert first.labels == {"task": "a", "update": "0"}
    assert (first.prompt, last.prompt) == ("user: Hi", "Plain")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_responses_with_no_host_sync(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("RLVITALS_OFFLINE", "1")
    given = arguments(layout)
    with Reporter("layouts", spool_dir=tmp_path, rank=0, world_size=1) as reporter:
        assert host_syncs(lambda: reporter.log(0, Rollouts(**given))) == {}
    check(pickle.loads(pickle.dumps(Rollouts(**given))))


def test_tensors_without_values_are_enough_to_make_one():
    given = arguments("packed")
    given = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in given.items()}
    assert len(Rollouts(**given)) == 3


@pytest.mark.parametrize("layout", ["packed", "padded array"])
def test_later_changes_do_not_reach_it(layout):
    given = arguments(layout)
    batch = Rollouts(**given)
    for value in [*given.values(), *given["rewards"].values(), *given["ids"]]:
        if isinstance(value, torch.Tensor | np.ndarray):
            value[...] = 0
    given["labels"]["task"][0] = "z"
    given["prompts"][0][0]["content"] = "Changed"
    check(batch)


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"mask": np.ones((3, 9))}, "slice it to the response tokens"),
        ({"entropy": np.ones((5, 3))}, "same layout and shape"),
        ({"logp": np.ones((3, 5, 2))}, "log-prob of each sampled token"),
        ({"tokens": [[1] * 4, [1] * 6, [1] * 5]}, "Pass the same sequences"),
        ({"tokens": [["a"] * 5] * 3}, "does not hold one number"),
        ({"mask": None}, "a mask of ones"),
        ({"kept": [1, 0]}, "one value for each of 3 sequences"),
        ({"rewards": np.ones((3, 5))}, "sum them"),
        ({"groups": [1]}, "repeat a prompt's value"),
        ({"labels": ["a", "b", "c"]}, "Give labels by name"),
        ({"labels": {"rank": 1}}, "other than rank"),
        ({"cu_seqlens": [0, 15]}, "Leave cu_seqlens out"),
        ({"logp": np.ones(7), "cu_seqlens": [5, 7]}, "with a leading 0"),
    ],
)
def test_a_wrong_argument_names_the_cure(changes, cure):
    with pytest.raises((ValueError, TypeError), match=cure):
        Rollouts(**arguments("padded array") | changes)


@pytest.mark.parametrize("empty", [[], [[]], np.zeros((0, 4)), np.zeros((2, 0)), np.zeros((2, 4))])
def test_a_batch_without_counted_tokens_has_no_responses(empty):
    assert Rollouts(empty, empty, empty, tokens=empty).responses() == []


def test_a_response_survives_the_wire_and_a_short_array_is_refused():
    response = Rollouts(**arguments("lists")).responses()[0]
    body = msgspec.json.encode(packing.pack(response))
    packed = msgspec.json.decode(body, type=packing.PackedResponse)
    np.testing.assert_equal(vars(packing.unpack(packed)), vars(response))
    with pytest.raises(wire.PushError, match="rollout_logp: it has 4 bytes, not 12"):
        packing.unpack(msgspec.structs.replace(packed, rollout_logp=b"1234"))


def loops_by_definition(tokens):
    ngrams = [tuple(tokens[i : i + 8]) for i in range(len(tokens) - 7)][::-1][:2048]
    seen = set()
    for count, ngram in enumerate(ngrams, 1):
        seen.add(ngram)
        if count >= 32 and 3 * len(seen) <= count:
            return True
    return False


def test_loops_are_found_as_defined():
    rng, sequences = random.Random(0), [[], [1] * 38, [1] * 39]
    for _ in range(400):
        words = range(rng.choice([2, 50, 150_000]))
        start = rng.choices(words, k=rng.choice([0, 30, 3000]))
        period = rng.choices(words, k=rng.choice([1, 5, 40, 700]))
        sequences.append(start + period * rng.randrange(6) ** 2 + [0] * rng.randrange(2))
    flat = np.array([token for each in sequences for token in each], np.int32)
    expected = list(map(loops_by_definition, sequences))
    assert ends_in_loop(flat, np.array(list(map(len, sequences)))).tolist() == expected
    assert 80 < sum(expected) < 320
