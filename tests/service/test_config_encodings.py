"""A config file means the same however an editor saved it."""

import pytest

from rlvitals_service import settings

UNICODE = ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"]
ADVICE = ["Ask the team 🔥", "Vérifier à 5 µs", "请检查采样器的温度和权重同步是否正常。" * 20]


@pytest.mark.parametrize(
    ("encoding", "advice"),
    [*((encoding, advice) for encoding in UNICODE for advice in ADVICE), ("cp1252", ADVICE[1])],
    ids=lambda text: text[:9],
)
def test_advice_survives_the_files_encoding(tmp_path, encoding, advice):
    mark = "\ufeff" if "16" in encoding else ""
    text = f'{mark}[alerts.rules.k3]\r\nadvice = "{advice}"\r\n'
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    assert settings.load(tmp_path / "c.toml").alerts.rules["k3"].advice == advice
