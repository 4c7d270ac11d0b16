"""The two things that an encoder keeps, and their bounds."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from tandem_core.errors import InvalidRequest, MediaTooLarge, Overloaded
from tandem_encoder.storage.embedding_cache import Embedding, EmbeddingCache
from tandem_encoder.storage.source_cache import SourceCache
from tests.support.tiers.inner_calls import source_of

MB = 10**6
A, B, C = (letter * MB for letter in (b"a", b"b", b"c"))


def fill(spool, file, data):
    async def chunks():
        yield data

    asyncio.run(spool.fill(file, chunks()))


def was_kept(spool, data, namespace=b""):
    with spool.reserve(namespace, [source_of(data)]) as [file]:
        if not (kept := file.is_complete):
            fill(spool, file, data)
        assert file.path.read_bytes() == data
    return kept


def test_the_store_evicts_the_least_recently_used_to_stay_within_its_bytes():
    store = EmbeddingCache(10)
    store.put("old", Embedding(None, b"1234"))
    store.put("new", Embedding(None, b"1234"))
    store.get("old")
    store.put("newest", Embedding(None, b"123"))
    store.put("too large", Embedding(None, bytes(11)))
    kept = [key for key in ("old", "new", "newest", "too large") if store.get(key)]
    assert (kept, store.used) == (["old", "newest"], 7)


def test_the_spool_evicts_the_least_recently_used_to_stay_within_its_bytes(tmp_path):
    spool = SourceCache(tmp_path, 2 * MB)
    assert [was_kept(spool, data) for data in (A, B, A, C, A, B)] == [0, 0, 1, 0, 1, 0]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == spool.used == 2 * MB


def test_kept_files_give_way_on_a_disk_smaller_than_the_capacity(tmp_path, monkeypatch):
    spool, disk = SourceCache(tmp_path, 99 * MB), (256 << 20) + 2 * MB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk - spool.used))
    assert [was_kept(spool, data) for data in (A, B, C, B, A)] == [0, 0, 0, 1, 0]
    assert spool.used == 2 * MB


def test_a_source_that_a_cleaner_removed_is_uploaded_again(tmp_path):
    spool = SourceCache(tmp_path / "spool", 9 * MB)
    was_kept(spool, A)
    shutil.rmtree(tmp_path / "spool")
    assert ([was_kept(spool, A), was_kept(spool, A)], spool.used) == ([0, 1], MB)


def test_a_source_is_not_found_from_another_namespace(tmp_path):
    spool = SourceCache(tmp_path, 9 * MB)
    assert [was_kept(spool, A, namespace) for namespace in (b"1", b"2", b"1")] == [0, 0, 1]


def test_a_reservation_is_all_or_nothing_and_never_evicts_what_is_pinned(tmp_path):
    spool = SourceCache(tmp_path, 2 * MB)
    was_kept(spool, A)
    with pytest.raises(MediaTooLarge, match=r"3,000,000 .* 2,000,000"):
        spool.reserve(b"", list(map(source_of, (A, B, C)))).__enter__()
    with spool.reserve(b"", [source_of(A), source_of(A)]), pytest.raises(Overloaded):
        spool.reserve(b"", [source_of(B), source_of(C)]).__enter__()
    assert spool.used == MB and was_kept(spool, A)


def test_bytes_that_do_not_match_their_digest_are_refused_and_forgotten(tmp_path):
    spool = SourceCache(tmp_path, 2 * MB)
    with spool.reserve(b"", [source_of(A)]) as [file], pytest.raises(InvalidRequest, match="SHA"):
        fill(spool, file, B)
    assert (spool.used, list(tmp_path.iterdir())) == (0, [])


def test_two_uploads_of_one_source_at_once_leave_one_copy(tmp_path):
    spool, sources = SourceCache(tmp_path, 2 * MB), [source_of(A)]
    with spool.reserve(b"", sources) as [slow], spool.reserve(b"", sources) as [quick]:
        fill(spool, quick, A)
        fill(spool, slow, A)
    assert (spool.used, len(list(tmp_path.iterdir()))) == (MB, 1)
