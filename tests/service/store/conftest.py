import pytest

from tests.support.store import Store


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The whole store suite runs on both databases."""
    on_postgres = request.param == "postgres"
    url = request.getfixturevalue("postgres").new_database() if on_postgres else None
    opened = Store(tmp_path / "data", url)
    yield opened
    opened.database.close()
