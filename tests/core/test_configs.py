"""Flattening a config: every kind of object, odd values, secrets and size."""

import argparse
import dataclasses
import enum
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvitals import configs

SECRET = "s3cr3t-Va1ue"


def flat(config):
    found, warnings = configs.flatten(config, ())
    assert not warnings
    return found.config


@dataclasses.dataclass
class AsDataclass:
    lr: float = 0.1
    optim: dict = dataclasses.field(default_factory=lambda: {"betas": (0.9, 0.95)})


class AsModel(pydantic.BaseModel):
    lr: float = 0.1
    optim: dict = {"betas": [0.9, 0.95]}


class AsTuple(NamedTuple):
    lr: float = 0.1
    optim: object = argparse.Namespace(betas=np.array([0.9, 0.95]))


class WithToDict:
    def to_dict(self):
        return dataclasses.asdict(AsDataclass())


class Plain:
    lr = 0.1

    def __init__(self):
        self.optim, self._cache = {"betas": [0.9, 0.95]}, 1

    @property
    def costly(self):
        pytest.fail("A property was run.")


@pytest.mark.parametrize("kind", [AsDataclass, AsModel, AsTuple, WithToDict, Plain])
def test_every_kind_of_config_gives_the_same_settings(kind):
    assert flat(kind()) == {"lr": 0.1, "optim.betas": "[0.9, 0.95]"}


def test_odd_values_become_json_scalars():
    class Hostile:
        def __repr__(self):
            pytest.fail("An unknown repr was run.")

        def to_dict(self):
            raise RuntimeError

    cases = {
        "nan": (float("nan"), "NaN"),
        "low": (-np.inf, "-Infinity"),
        "seed": (2**63, str(2**63)),
        "half": (np.float32(0.5), 0.5),
        "flag": (np.True_, True),
        "path": (Path("out/a"), "out/a"),
        "mode": (enum.Enum("Mode", "FAST").FAST, "FAST"),
        "dtype": (torch.bfloat16, "torch.bfloat16"),
        "tensor": (torch.ones(1), "<Tensor>"),
        "table": (pd.DataFrame({"a": [1]}), "<DataFrame>"),
        "reward": (json.dumps, "json.dumps"),
        "set": ({"b", "a"}, '["a", "b"]'),
        "empty": ({}, "{}"),
        "nul": ("a\0\ud800", "a\ufffd\ufffd"),
        "hostile": (Hostile(), "<Hostile>"),
    }
    config = {name: value for name, (value, _) in cases.items()}
    config |= {"again": config, 3: [{"a": None}]}
    expected = {name: value for name, (_, value) in cases.items()}
    assert flat(config) == expected | {"again": "<cycle>", "3.0.a": None}


@pytest.mark.parametrize("config", ["config.yaml", 3, [1], object()])
def test_a_config_without_names_is_ignored_with_a_warning(config):
    found, (warning,) = configs.flatten(config, "one")
    assert (found.config, found.tags) == ({}, ["one"]) and "Give a dict" in warning


@pytest.mark.parametrize(
    "config",
    [
        {"hub_token": SECRET},
        {"wandb": {"apiKey": SECRET}},
        {"wandb_key": SECRET},
        {"credentials": {"anything": [SECRET]}},
        {"db": f"postgresql://me:{SECRET}@db/runs"},
        {f"https://me:{SECRET}@judge": 1},
        {"judges": [f"https://judge/v1?api_key={SECRET}"]},
        {"argv": ["--lr", "1", "--api-key", SECRET]},
        {"command": f"serve --api-key {SECRET}"},
        {"headers": [("Authorization", SECRET)]},
        {"extra": json.dumps({"password": SECRET})},
        {"env": [{"name": "HF_TOKEN", "value": SECRET}]},
        {"note": f"sk-{SECRET}0123456789"},
        {"pem": f"-----BEGIN PRIVATE KEY-----\n{SECRET}"},
        {"x" * 300 + "_token": SECRET},
        {"wrapped": pydantic.SecretStr(SECRET)},
    ],
)
def test_secrets_are_left_out(config):
    found = flat(config)
    assert found and SECRET not in json.dumps(found)


def test_a_secret_of_the_environment_is_left_out_under_any_name(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    found, _ = configs.flatten({"judge": SECRET}, [f"by {SECRET}"])
    assert (found.config, found.tags) == ({"judge": "[redacted]"}, ["by [redacted]"])


def test_settings_that_only_sound_secret_are_kept():
    config = {"max_tokens": 512, "eos_token": "end", "tokenizer": "Qwen/Qwen3-8B"}
    config |= {"hub_token": None, "use_auth_token": True, "pad_token_id": 0, "max_token": 8192}
    config |= {"think_end_token": "</think>", "reward_fn_key": "data_source", "image_key": "images"}
    config |= {"model_revision": "0123456789" * 4, "url": "http://judge:8000/v1"}
    config |= {"distillation.teacher_key": "data_source"}
    assert flat(config) == config


def test_an_oversized_config_keeps_its_small_sections():
    vocabulary = {f"word{index}": "x " * 400 for index in range(100_000)}
    found, warnings = configs.flatten({"vocabulary": vocabulary, "z": {"lr": 1}, "seed": 7}, ())
    assert found.config["seed"] == 7 and found.config["z.lr"] == 1
    assert found.config[configs.CUT_KEY] is True and "was cut" in warnings[0]
    assert len(json.dumps(found.config)) < 1.01 * configs.MAX_BYTES
    assert flat(found.config) == found.config  # The sidecar cuts nothing more.


def test_a_config_that_expands_without_end_is_cut():
    config = {"lr": 1}
    for _ in range(40):
        config = {str(index): config for index in range(10)}
    assert configs.flatten(config, ())[0].config == {configs.CUT_KEY: True}


def test_long_texts_are_cut_and_still_differ():
    found, (warning,) = configs.flatten({"a": "x " * 900 + "a", "b": "x " * 900 + "b"}, ())
    assert found.config["a"] != found.config["b"] and len(found.config["a"]) == 1000
    assert "1,000 characters" in warning


_leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
_values = st.recursive(
    _leaves, lambda inner: st.lists(inner) | st.dictionaries(_leaves, inner), max_leaves=10
)


@settings(max_examples=40, deadline=None)
@given(_values, _values)
def test_anything_gives_storable_json(config, tags):
    found, _ = configs.flatten(config, tags)
    text = json.dumps([found.config, found.tags], allow_nan=False, ensure_ascii=False)
    assert text.encode() and "\0" not in "".join([*found.config, *found.tags])
