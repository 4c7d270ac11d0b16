"""The embedding cache and the source cache stay within their limits."""

import asyncio
import contextvars
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tandem_core.errors import InvalidRequest, MediaTooLarge, Overloaded
from tandem_core.runtime.fairness import Owner, current_owner
from tandem_core.v1.layout_pb2 import EmbeddingShape
from tandem_encoder.storage import source_cache
from tandem_encoder.storage.embedding_cache import Embedding, EmbeddingCache
from tandem_encoder.storage.source_cache import SourceCache
from tests.support.tiers.inner_calls import source_of

MB = 10**6
A, B, C = (letter * MB for letter in (b"a", b"b", b"c"))


def fill(cache, file, data):
    async def chunks():
        yield data

    asyncio.run(cache.fill(file, chunks()))


def was_cached(cache, data, namespace=b""):
    with cache.reserve(namespace, [source_of(data)]) as [file]:
        if not (kept := file.is_complete):
            fill(cache, file, data)
        assert file.path.read_bytes() == data
    return kept


def test_the_embedding_cache_evicts_the_least_recently_used_to_stay_within_its_bytes():
    cache = EmbeddingCache(20)

    def put(key, rows):  # Each row has two bytes.
        cache.put(key, Embedding(EmbeddingShape(rows=rows, planes=1, width=1), messages=()))

    put("old", 4)
    put("new", 4)
    cache.get("old")
    put("newest", 3)
    put("too large", 11)
    kept = [key for key in ("old", "new", "newest", "too large") if cache.get(key)]
    assert (kept, cache.used) == (["old", "newest"], 14)


def test_the_source_cache_evicts_the_least_recently_used_to_stay_within_its_bytes(tmp_path):
    cache = SourceCache(tmp_path, 2 * MB)
    assert [was_cached(cache, data) for data in (A, B, A, C, A, B)] == [0, 0, 1, 0, 1, 0]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == cache.used == 2 * MB


def test_the_source_cache_bounds_its_number_of_files_and_evicts_small_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(source_cache, "_MAX_FILES", 10)
    cache = SourceCache(tmp_path, 9 * MB)
    was_cached(cache, A)
    was_cached(cache, b"in use")
    with cache.reserve(b"", [source_of(b"in use")]):
        for number in range(30):
            was_cached(cache, b"%d" % number)
    assert len(cache._cached) == len(list(tmp_path.iterdir())) == 10
    assert [was_cached(cache, data) for data in (A, b"in use", b"22", b"21")] == [1, 1, 1, 0]


def test_files_are_evicted_on_a_disk_smaller_than_the_capacity(tmp_path, monkeypatch):
    cache, disk = SourceCache(tmp_path, 99 * MB), (256 << 20) + 2 * MB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk - cache.used))
    assert [was_cached(cache, data) for data in (A, B, C, B, A)] == [0, 0, 0, 1, 0]
    assert cache.used == 2 * MB


def test_a_source_that_a_cleaner_removed_is_uploaded_again(tmp_path):
    cache = SourceCache(tmp_path / "cache", 9 * MB)
    was_cached(cache, A)
    shutil.rmtree(tmp_path / "cache")
    assert ([was_cached(cache, A), was_cached(cache, A)], cache.used) == ([0, 1], MB)


def test_a_source_is_not_found_from_another_namespace(tmp_path):
    cache = SourceCache(tmp_path, 9 * MB)
    assert [was_cached(cache, A, namespace) for namespace in (b"1", b"2", b"1")] == [0, 0, 1]


def test_a_reservation_is_all_or_nothing_and_never_evicts_what_is_pinned(tmp_path):
    cache = SourceCache(tmp_path, 2 * MB)
    was_cached(cache, A)
    with pytest.raises(MediaTooLarge, match=r"3,000,000 .* 2,000,000"):
        cache.reserve(b"", list(map(source_of, (A, B, C)))).__enter__()
    with cache.reserve(b"", [source_of(A), source_of(A)]), pytest.raises(Overloaded):
        cache.reserve(b"", [source_of(B), source_of(C)]).__enter__()
    assert cache.used == MB and was_cached(cache, A)


def test_a_size_that_is_only_declared_evicts_nothing_and_keeps_nobody_out(tmp_path):
    cache = SourceCache(tmp_path, 2 * MB)
    was_cached(cache, A)
    with cache.reserve(b"", [source_of(C + C)]) as [declared]:
        assert was_cached(cache, A) and not was_cached(cache, B)
        with cache.reserve(b"", [source_of(B)]), pytest.raises(Overloaded):
            fill(cache, declared, C + C)
    assert cache.used == 2 * MB


def test_bytes_that_do_not_match_their_digest_are_refused_and_forgotten(tmp_path):
    cache = SourceCache(tmp_path, 2 * MB)
    with cache.reserve(b"", [source_of(A)]) as [file], pytest.raises(InvalidRequest, match="SHA"):
        fill(cache, file, B)
    assert (cache.used, list(tmp_path.iterdir())) == (0, [])


def test_two_uploads_of_one_source_at_once_leave_one_copy(tmp_path):
    cache, sources = SourceCache(tmp_path, 2 * MB), [source_of(A)]
    with cache.reserve(b"", sources) as [slow], cache.reserve(b"", sources) as [quick]:
        fill(cache, quick, A)
        fill(cache, slow, A)
    assert (cache.used, len(list(tmp_path.iterdir()))) == (MB, 1)


@pytest.mark.parametrize("uploads_overlap", [False, True])
def test_a_tenant_cannot_pin_the_room_that_another_needs(tmp_path, uploads_overlap):
    cache, contents = SourceCache(tmp_path, 8 * MB), [bytes([n]) * MB for n in range(8)]

    def pin_until_refused(tenant):
        current_owner.set(Owner(tenant))
        files = (held.enter_context(cache.reserve(tenant, [source_of(c)]))[0] for c in contents)
        with pytest.raises(Overloaded, match="--spool-gb"):
            for file, data in zip(list(files) if uploads_overlap else files, contents, strict=True):
                fill(cache, file, data)
        return cache.used

    with ExitStack() as held:
        used = [contextvars.copy_context().run(pin_until_refused, each) for each in (b"a", b"b")]
    assert used == [6 * MB, 7 * MB]
    assert not cache._pinned_bytes.total()
