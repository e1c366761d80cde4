"""A file gives the same names and values in every encoding that needs no `--encoding`."""

import gzip
import json
import tracemalloc

import pytest
from typer.testing import CliRunner

from rlvitals.errors import SetupError
from rlvitals_service.cli import app
from rlvitals_service.decoding import decode
from rlvitals_service.importers import formats

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
WESTERN_NAMES = ["a", "durée", "µs", "€", "ÄÖÜ", "±", "naïve’s"]
OTHER_NAMES = ["奖励", "награда", "Δkl", "🎉"]
SHORT_FILES = [
    "step,{}\n1,2\n",
    "{},step\n2,1",
    "run;step;a\r\n{};1;0,5\r\n",
    '{{"step": 1, "{}": 1}}\n',
    "\x1b[36m(Runner pid=1)\x1b[0m step:1 - {}:1\n",
]


@pytest.fixture
def read(tmp_path):
    def read(data, encoding=None):
        path = tmp_path / "file"
        path.write_bytes(data)
        return {
            (record.step, name): stat.sum
            for _, push in formats.read(path, encoding)
            for record in push.records
            for name, stat in record.stats.items()
        }

    return read


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_short_files_are_not_misread(encoding):
    names = WESTERN_NAMES if encoding == "cp1252" else WESTERN_NAMES + OTHER_NAMES
    texts = [text.format(name) for text in SHORT_FILES for name in names]
    texts += [f"# A last line without its end: {name}" for name in names]
    assert [decode(text.encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("start", ["# ", "x" * 2047, "step,награда\n", "step,a\n" + "\0" * 500])
def test_the_start_of_a_file_does_not_mislead(encoding, start):
    text = start + "请检查采样器的温度和权重同步是否正常。" * 5 + "\n1,2\n"
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["", "\n", "\r\n"])
def test_an_empty_file_stays_empty(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("lines", [1000, 400_000])  # The library has another path from 10 MB.
def test_one_accent_far_into_a_file(encoding, lines):
    text = "waiting for the placement group\n" * lines + "step:1 - durée €:1\n"
    assert decode(text.encode(encoding))[-20:] == text[-20:]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_log_cut_inside_a_character(read, encoding, compress):
    data = "step:1 - 奖励:2\n 5%|█▏".encode(encoding)
    for missing in (1, 2, 3):
        assert read(compress(data[:-missing])) == {(1, "verl/奖励"): 2}


@pytest.mark.parametrize("damage", ["▏▏".encode()[:-1], b"\xe9", b"\xff\n"])
def test_a_log_that_went_on_after_a_cut_character(read, caplog, damage):
    data = "step:1 - 奖励:2\n 5%|".encode() + damage + "\nstep:2 - 奖励:3\n".encode()
    assert read(data) == {(1, "verl/奖励"): 2, (2, "verl/奖励"): 3}
    assert caplog.text.count("line 2 is not valid utf-8") == 1


def test_a_log_damaged_where_it_first_leaves_ascii_is_read_as_utf_8_on_request(read):
    data = "step:1 - a:2\n 5%|▏▏".encode()[:-1] + "\nstep:2 - 奖励:3\n".encode()
    assert sorted(read(data).values()) == [2, 3]
    assert read(data, "utf-8") == {(1, "verl/a"): 2, (2, "verl/奖励"): 3}


@pytest.mark.parametrize(
    "line", ["step:1 - a:2", '{"run": "r", "records": [{"step": 1, "stats": {"a": 2}}]}']
)
def test_logs_and_exports_are_streamed(tmp_path, line):
    path = tmp_path / "large"
    path.write_text(f"{line}\n" + f"# {'x' * 1000}\n" * 5000)
    list(formats.read(path))  # Fills the library's caches.
    tracemalloc.start()
    try:
        assert list(formats.read(path))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_gbk_is_read_when_it_is_named_and_pointed_out_otherwise(tmp_path, caplog):
    path = tmp_path / "table.csv"
    path.write_bytes("step,奖励\n1,0.5\n".encode("gbk"))
    command = ["import", str(path), "--dry-run", "--json"]
    done = CliRunner().invoke(app, [*command, "--encoding", "gbk"])
    assert json.loads(done.stdout)["runs"][0]["roles"][0]["metrics"] == ["奖励"]
    assert caplog.text == ""
    CliRunner().invoke(app, command)
    assert "read as Windows-1252. If names look wrong, give its encoding" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("gkb", "'gkb' is not a known text encoding. Give the file's encoding with --encoding"),
        ("hex", "'hex' is not a known text encoding"),
        ("utf-16-le", "check that it is saved as utf-16-le, as --encoding says"),
        ("utf-16", "Give the file's encoding with --encoding"),
    ],
)
def test_an_unknown_or_wrong_encoding_is_named(read, encoding, message):
    with pytest.raises(SetupError, match=message):
        read("Title\nstep,奖励\n1,0.5\n".encode("gbk"), encoding)


def test_a_backtest_takes_an_encoding(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes("run,step,reward\n实验,1,0.5\n".encode("gbk"))
    done = CliRunner().invoke(app, ["backtest", str(path), "--encoding", "gbk", "--json"])
    assert [each["run"] for each in json.loads(done.stdout)["runs"]] == ["实验"]
