"""Threads, workers and the KV cache follow the cgroup. Each test writes its own cgroup files."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tandem_compute import capacity
from tandem_core.contract import GB
from tandem_core.runtime import cgroups

UNLIMITED_V1 = 9223372036854771712
V2 = "30 23 0:26 / {}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 23 0:27 {root} {{0}}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 23 0:28 {root} {{0}}/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "33 23 0:29 {root} {{0}}/memory rw - cgroup cgroup rw,memory\n"
    "34 23 0:30 / {{0}}/unified rw - cgroup2 cgroup2 rw\n"
)


def in_v2(path, files):
    return f"0::{path}\n", V2, {f"v2/{name}": text for name, text in files.items()}


def in_v1(path, files, root="/"):
    groups = f"4:memory:{path}\n3:cpu,cpuacct:{path}\n2:cpuset:/\n1:name=systemd:/\n0::/\n"
    return groups, V1.format(root=root), files


def limits_v1(folder, quota, memory):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 50_000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


def write(folder, groups, mounts, files):
    """Returns a folder that stands in for /proc/self."""
    mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts.format(folder)
    for name, text in (files | {"cgroup": groups.strip(), "mountinfo": mounts.strip()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


CASES = {
    "v2, no limit": (in_v2("/", {"cpu.max": "max 100000", "memory.max": "max"}), 8, 64),
    "v2, a container": (in_v2("/", {"cpu.max": "250000 100000", "memory.max": 3 * GB}), 3, 3),
    "v2, a tenth of a core": (in_v2("/", {"cpu.max": "10000 100000"}), 1, 64),
    "v2, over the host": (in_v2("/", {"cpu.max": "6400000 100000", "memory.max": 99 * GB}), 8, 64),
    "v2, throttled": (in_v2("/a", {"a/memory.high": 2 * GB, "a/memory.max": 3 * GB}), 8, 2),
    "v2, nested": (
        in_v2(
            "/pods/pod:1/app",
            {
                "pods/cpu.max": "200000 100000",
                "pods/memory.max": 9 * GB,
                "pods/pod:1/memory.max": 4 * GB,
                "pods/pod:1/app/cpu.max": "600000 100000",
                "pods/pod:1/app/memory.max": "max",
                "pods/neighbour/cpu.max": "100000 100000",
                "pods/pod:1/app/child/memory.max": GB,
            },
        ),
        2,
        4,
    ),
    "v1, no limit": (in_v1("/", limits_v1("", -1, UNLIMITED_V1)), 8, 64),
    "v1, nested": (
        in_v1("/a/b", limits_v1("a", 200_000, 9 * GB) | limits_v1("a/b", -1, 5 * GB)),
        4,
        5,
    ),
    "v1, only the container is mounted": (
        in_v1(
            r"/a\x2db/inner",
            limits_v1("", 150_000, 6 * GB) | limits_v1("inner", 100_000, UNLIMITED_V1),
            root=r"/a\134x2db",
        ),
        2,
        6,
    ),
    "v1, mounted under another name": (in_v1("/", limits_v1("", 50_000, GB), root="/a"), 1, 1),
    "v1, a hidden ancestor": (
        in_v1("/a", {"memory/memory.stat": f"rss 1\nhierarchical_memory_limit {7 * GB}"}, "/a"),
        8,
        7,
    ),
}


@pytest.fixture
def large_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GB}.get)


@pytest.mark.parametrize(("cgroup", "cores", "memory_gb"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(large_host, monkeypatch, tmp_path, cgroup, cores, memory_gb):
    monkeypatch.setattr(cgroups, "_PROCESS", write(tmp_path, *cgroup))
    assert (cgroups.usable_cores(), capacity.machine_bytes()) == (cores, memory_gb * GB)


def test_a_system_without_cgroups_has_the_whole_host(large_host, monkeypatch, tmp_path):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    assert (cgroups.usable_cores(), capacity.machine_bytes()) == (8, 64 * GB)


def test_a_media_workers_threads_follow_its_cgroup(tmp_path):
    script = """
import pathlib, sys
from tandem_core.runtime import cgroups
cgroups._PROCESS = pathlib.Path(sys.argv[1])
from PIL import AvifImagePlugin
from tandem_encoder.media import reader
from tandem_encoder.media.video import decoder
print(decoder.THREADS, AvifImagePlugin.DEFAULT_MAX_THREADS)
"""
    process = write(tmp_path, *in_v2("/pod/app", {"pod/cpu.max": "100000 100000"}))
    assert subprocess.check_output([sys.executable, "-c", script, process]) == b"1 1\n"


@dataclass
class InCgroup:
    """A tier's `prepare`. The host seems to have 64 cores, and --threads is not given."""

    process: Path

    def __call__(self):
        del os.environ["TANDEM_THREADS"]
        os.sched_getaffinity = lambda _: set(range(64))
        torch.set_num_threads(64)
        cgroups._PROCESS = self.process


def test_tiers_size_themselves_by_their_cgroup(tiers, tiny, tmp_path):
    limits = {"pod/cpu.max": "300000 100000", "pod/memory.max": 3 * GB}
    prepare = InCgroup(write(tmp_path, *in_v2("/pod/app", limits)))
    started = [
        tiers.start("encoder", tiny, prepare=prepare),
        tiers.start("decoder", tiny, prepare=prepare),
        tiers.start("decoder", tiny, prepare=prepare, kv_cache_gb=3.1, threads=1),
    ]
    for tier in started:
        tier.wait_until_listening()
    encoder, decoder, with_flags = (tier.log.read_text() for tier in started)
    assert "kernels on 3 threads" in encoder
    assert "With 3 cores and 3.0 GB: --media-workers 2," in encoder
    assert "kernels on 3 threads" in decoder
    assert "a KV cache of 0.85 GB" in decoder and "0.75 GB of embeddings" in decoder
    assert "kernels on 1 threads" in with_flags
    assert ["Lower --kv-cache-gb" in log for log in (decoder, with_flags)] == [False, True]
