"""Files that carry signals between a test process and its forked tiers.

A test can hold answers open, so that it never needs one that is "long enough" to still be running.
"""

import functools
import hashlib
import os
import secrets
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

# A held answer has this many tokens before it waits.
TOKENS_BEFORE_A_HOLD = 8


@functools.cache
def _own_folder():
    return tempfile.TemporaryDirectory(prefix="test-cues-")


def folder():
    return Path(_own_folder().name)


def namespace_of(salt):
    return hashlib.sha256(salt.encode()).digest()


def root_hash_of(salt):
    """What `Sequence.block_hash(-1)` is for a request with this cache_salt."""
    return hashlib.sha256(namespace_of(salt)).digest()


@contextmanager
def holding(salt=None, *, until_there_are=0):
    """Yields a cache_salt. Answers with it start, and then advance only in other requests' steps.

    So they are in every batch of the other requests, and end after them, however slow the test is.
    The hold ends with the block, or when one scheduler has `until_there_are` such answers.
    """
    salt = salt or secrets.token_hex(8)
    cue = folder() / root_hash_of(salt).hex()
    cue.write_text(str(until_there_are))
    try:
        yield salt
    finally:
        cue.unlink(missing_ok=True)


def uses(tier, replica):
    """Whether the gateway or decoder `tier` has seen the replica's current process serving."""
    return (folder() / f"{tier.process.pid} uses {replica.state().replica.instance_id}").exists()


def follow(shared):
    """Runs in a forked tier. `shared` is the `folder()` of the test process."""
    _hold_answers(shared)
    _report_replicas_in_use(shared)


def _hold_answers(shared):
    from tandem_decoder.engine.engine import Engine

    schedule = Engine._schedule

    def is_held(engine, sequence):
        root = sequence.block_hash(-1)
        # Holding a sequence that runs alone would stop all the others too.
        if sequence.num_output_tokens < TOKENS_BEFORE_A_HOLD or engine.scheduler.is_alone(sequence):
            return False
        with suppress(FileNotFoundError):
            awaited = int((shared / root.hex()).read_text())
            arrived = sum(each.block_hash(-1) == root for each in engine._requests)
            if not awaited or arrived < awaited:
                return True
            (shared / root.hex()).unlink()
        return False

    def patched(engine):
        chunks = schedule(engine)
        if chunks and all(is_held(engine, chunk.sequence) for chunk in chunks):
            engine.progress.tick()
            time.sleep(0.005)
            return []
        return chunks

    Engine._schedule = patched


def _report_replicas_in_use(shared):
    from tandem_core.rpc.pool import Replica

    note = Replica.note

    def patched(replica, problem, **options):
        note(replica, problem, **options)
        file = shared / f"{os.getpid()} uses {replica.info.instance_id}"
        with suppress(FileNotFoundError):
            if problem:
                file.unlink()
            else:
                file.touch()

    Replica.note = patched
