"""`tandem batch` as a process: with kills, signals, a full disk and a terminal."""

import os
import pty
import random
import resource
import signal
import subprocess
import termios
import time
from contextlib import suppress
from importlib import import_module
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from tandem.batch import BatchError, BatchStopped
from tests.support.tiers.cluster import PATIENCE_S, eventually
from tests.tandem.batch.gateway_proxy import hang
from tests.tandem.batch.jobs import command, ids, lines, pictures, run, write_rows


def size(file):
    return file.stat().st_size if file.exists() else 0


def test_a_job_that_is_killed_again_and_again_ends_as_if_undisturbed(
    caption, proxy, folder, output, errors
):
    rows = [*pictures(25), *pictures(5), *({"id": 50 + n, "path": "clip.mp4"} for n in range(10))]
    rows += [{"id": 60 + n, "path": ("page.png", "absent.png")[n % 2]} for n in range(12)]
    rng = random.Random(0)
    rng.shuffle(rows)
    reference = caption(rows, to=folder / "reference.jsonl", window=1)

    def kill_after(more_bytes):
        flags = {"server": proxy.address, "window": 1, "concurrency": 4}
        job = command(folder / "in.jsonl", output=output, **flags)
        # Calls hang after the first 35, so a late kill cannot let one run do half of the job.
        enough, max_calls = size(output) + more_bytes, len(proxy.requested_files) + 35
        proxy.before = lambda _, context: len(proxy.requested_files) > max_calls and hang(context)
        with subprocess.Popen(job, stderr=subprocess.DEVNULL) as process:
            eventually(
                lambda: (
                    process.poll() is not None
                    or size(output) >= enough
                    or len(proxy.requested_files) > max_calls
                )
            )
            time.sleep(rng.uniform(0, 0.02 if more_bytes else 0.6))
            process.kill()
        return process.returncode

    statuses = [kill_after(0)]
    while statuses[-1] == -signal.SIGKILL:
        statuses.append(kill_after(rng.randrange(1, size(reference.output) // 3)))

    def outcomes(file, column):
        return sorted(
            (line["id"], line.get("start_s", 0), str(line[column])) for line in lines(file)
        )

    assert (len(statuses) > 2, statuses[-1]) == (True, 1)
    assert (reference.captioned, reference.failed) == (30 + 10 * 5, 12)
    assert len({line["caption"] for line in lines(output)}) > 10, "captions must tell rows apart"
    assert outcomes(output, "caption") == outcomes(reference.output, "caption")
    assert outcomes(errors, "error") == outcomes(reference.errors, "error")


def test_a_kill_in_the_middle_of_retrying_loses_no_row(caption, proxy, folder, output, errors):
    caption([*pictures(1), *({"id": n, "path": f"late-{n}.png"} for n in (1, 2, 3, 4))])
    for number in (2, 3):
        (folder / f"{number}.png").rename(folder / f"late-{number}.png")
    proxy.before = lambda name, context: name == "late-3.png" and hang(context)
    flags = {"server": proxy.address, "concurrency": 1, "retry_failed": True}
    with subprocess.Popen(command(folder / "in.jsonl", output=output, **flags)) as process:
        eventually(lambda: "late-3.png" in proxy.requested_files or process.poll() is not None)
        process.kill()
    assert (ids(output), ids(errors)) == ([0, 2], [1])
    caption()
    assert (ids(output), ids(errors)) == ([0, 2, 3], [1, 4])


def test_a_full_disk_stops_the_job_with_whole_lines(caption, address, folder, output):
    source = write_rows(folder / "in.jsonl", pictures(12))
    ran = run(
        command(source, output=output, server=address),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert ran.returncode == 3
    assert f"Error: Cannot write {output}: File too large" in ran.stderr
    saved = len(lines(output))
    assert 0 < saved == caption().resumed < 12
    assert ids(output) == list(range(12))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_job_with_a_summary(proxy, folder, output, errors, stop):
    proxy.before = lambda name, context: name == "0.png" or hang(context)
    source = write_rows(folder / "in.jsonl", pictures(3))
    with subprocess.Popen(
        command(source, output=output, server=proxy.address, concurrency=1),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: "1.png" in proxy.requested_files or process.poll() is not None)
        process.send_signal(stop)
        _, stderr = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, ids(output), ids(errors)) == (128 + stop, [0], [])
    assert "1/3 rows, 0 failed" in stderr
    assert "Seconds for each caption: upload and plan" in stderr
    assert "Captions cut short by --max-tokens: 1" in stderr
    assert "\r" not in stderr
    assert "Traceback" not in stderr


def test_a_pod_takes_its_own_shard_and_file_and_a_terminal_gets_a_bar(address, folder, output):
    source = write_rows(folder / "in.jsonl", pictures(8))
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    with subprocess.Popen(
        command(source, output=output),
        stderr=terminal,
        env=os.environ
        | {"JOB_COMPLETION_INDEX": "1", "TANDEM_SHARD": "2", "TANDEM_SERVER": address},
    ) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", 0) as file, suppress(OSError):
            while chunk := file.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"%|" in shown
    assert 0 < len(lines(folder / "out.1-of-2.jsonl")) < 8


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    """Runs the command in this process, with a mock for `run_job`."""
    cli = import_module("tandem.cli.batch")
    for module in ("lifecycle", "signal"):  # They would change this process's signal handlers.
        monkeypatch.setattr(cli, module, Mock())

    def invoke(run_job, *flags):
        monkeypatch.setattr(cli, "run_job", run_job)
        arguments = [str(tmp_path), "--output=k.jsonl", *flags]
        return CliRunner().invoke(cli.batch, arguments, env={"JOB_COMPLETION_INDEX": "1"})

    return invoke


@pytest.mark.parametrize(
    ("error", "status"), [(BatchError("No."), 2), (BatchStopped("Later."), 3), (KeyError(), 3)]
)
def test_the_status_tells_a_refusal_from_a_stop(invoke, error, status):
    assert invoke(Mock(side_effect=error)).exit_code == status


@pytest.mark.parametrize(("shard", "name"), [("0/2", "k.jsonl"), ("2", "k.1-of-2.jsonl")])
def test_in_a_pod_only_a_shard_without_its_index_renames_the_output(invoke, shard, name):
    invoke(run_job := Mock(), f"--shard={shard}", "--prompt-column=")
    job = run_job.call_args.args[0]
    assert (job.results_file.name, job.prompt_name) == (name, "")


@pytest.mark.parametrize(
    ("flag", "message"), [("--shard=a/2", "not I/N"), ("--response-format={", "neither JSON nor")]
)
def test_a_flag_that_cannot_be_parsed_is_a_usage_error(invoke, flag, message):
    result = invoke(Mock(), flag)
    assert result.exit_code == 2 and message in result.stderr


def test_a_dry_run_lists_missing_files_and_counts_the_jobs_tokens(caption, address, folder, output):
    rows = [*pictures(2), {"path": "clip.mp4"}, {"path": "absent.png"}, {"path": "page.png"}]
    source = write_rows(folder / "in.jsonl", rows)
    ran = run(command(source, output=output, server=address, window=2, dry_run=True))
    assert (ran.returncode, list(folder.glob("out*"))) == (1, [])
    assert "absent.png does not exist" in ran.stdout
    assert "page.png: The file is an HTML page" in ran.stdout
    tokens = caption(window=2).prompt_tokens
    assert f"5 captions, {tokens:,} prompt tokens, and at most 20 generated" in ran.stdout
