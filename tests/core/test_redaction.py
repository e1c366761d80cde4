"""Secrets stay out of what is sent, and the rest of a message stays readable."""

import pytest

from rlvitals import wire
from rlvitals.redaction import is_secret_name, redact
from rlvitals.reporting.endings import describe


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at postgresql://me:p@ss/w0rd@db:5432/x", "at postgresql://me:#@db:5432/x"),
        ("cloning https://abc123@git.example/x", "cloning https://#@git.example/x"),
        ("GET /x?api_key=abc&page=2", "GET /x?api_key=#&page=2"),
        (
            "url=https://s3.example/x?X-Amz-Signature=abc",
            "url=https://s3.example/x?X-Amz-Signature=#",
        ),
        ("{'password': 'two words', 'user': 'me'}", "{'password': #, 'user': 'me'}"),
        ("Authorization: Basic bWU6eW91 was refused", "Authorization: # was refused"),
        ("sent Bearer abc.def-ghi", "sent Bearer #"),
        ("ran --wandb-key abc --lr 3", "ran --wandb-key # --lr 3"),
        ("bad hf_" + "a1" * 17 + " and sk-" + "x" * 30, "bad # and #"),
        ("to https://hooks.slack.com/services/T0/B0/xyz", "to https://hooks.slack.com/#"),
        ("no access with s3cr3t-value!", "no access with #!"),
    ],
)
def test_secrets_are_left_out(text, expected, monkeypatch):
    monkeypatch.setenv("MY_JUDGE_API_KEY", "s3cr3t-value")
    assert redact(text) == expected.replace("#", "[redacted]")


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "max_new_tokens=4096, eos_token='</s>', pad_token_id=0, tokenizer=qwen",
        "the token expired; missing key: lm_head.weight",
        "no file /work/models/" + "ab" * 20 + "/config.json",
        "http://host:8000/users/me@example.org said true",
    ],
)
def test_ordinary_messages_are_unchanged(text, monkeypatch):
    monkeypatch.setenv("PWD", "/work/models")
    monkeypatch.setenv("USE_AUTH", "true")
    assert redact(text) == text


def test_names():
    assert all(
        map(is_secret_name, ["HF_TOKEN", "hub_token", "apiKey", "db.password", "PGPASSWORD"])
    )
    assert not any(map(is_secret_name, ["TOKENIZERS_PARALLELISM", "max_tokens", "prompt_key"]))


def test_an_exception_is_its_type_and_first_line():
    class UnprintableError(Exception):
        def __str__(self):
            raise TypeError

    assert describe(ValueError("\nbad \x1b[0m\ud800value\nmore")) == "ValueError: bad  [0m value"
    assert describe(UnprintableError()) == "UnprintableError"
    long = describe(
        OSError("x" * (wire.MAX_ERROR_LENGTH - 14) + " hunter2hunter2"), ["hunter2" * 2]
    )
    assert len(long) == wire.MAX_ERROR_LENGTH and "hunt" not in long
