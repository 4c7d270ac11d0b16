import pytest

from tandem.batch.inputs.formats import cursor, tar


@pytest.fixture(autouse=True)
def _new_cursor(monkeypatch):
    monkeypatch.setattr(cursor, "_per_thread", cursor._PerThread())


@pytest.fixture
def opened(monkeypatch):
    """Has an item for each time that a compressed tar is read again from its start."""
    opened, open_stream = [], tar.open_stream
    monkeypatch.setattr(tar, "open_stream", lambda file: opened.append(file) or open_stream(file))
    monkeypatch.setattr(cursor, "_SPOOL_BYTES", 1000)
    return opened
