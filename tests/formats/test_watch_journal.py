"""The journal that `rlvitals watch` left after two steps, which it could not send."""

import gzip
from contextlib import closing
from pathlib import Path

from rlvitals.client.connection import SidecarConnection
from rlvitals_service.importers.following.journal import Journal
from rlvitals_service.importers.following.watcher import Watcher
from rlvitals_service.importers.input_file import InputFile
from rlvitals_service.importers.name_map import NO_NAME_MAP

SAMPLE = Path(__file__).with_name("watch_journal_1.db.gz")


def test_a_stored_journal_is_delivered_and_continued(new_sidecar, tmp_path):
    sidecar = new_sidecar().start()
    (tmp_path / "journal.db").write_bytes(gzip.decompress(SAMPLE.read_bytes()))
    log = tmp_path / "train.log"
    log.write_text("".join(f"step:{n} - actor/entropy:{n}\n" for n in (1, 2, 3)))
    with closing(Journal(tmp_path / "journal.db")) as journal:
        assert (journal.count_unsent(), journal.state.text.lines) == (2, 2)
        watcher = Watcher(
            InputFile(log), None, NO_NAME_MAP, SidecarConnection(sidecar.url), journal
        )
        with closing(watcher):
            while watcher.turn():
                pass
    points = sidecar.points("train", "entropy")
    assert [(p["step"], p["count"], p["sum"]) for p in points] == [(n, 1, n) for n in (1, 2, 3)]
