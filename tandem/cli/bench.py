"""`tandem bench`: a load test that reports latency percentiles and throughput."""

import secrets
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tandem import flags
from tandem.bench.report import output_files
from tandem.bench.targets.base import Options, Target
from tandem.bench.workload.files import File
from tandem.bench.workload.requests import Workload
from tandem.cli import bench_flags
from tandem.cli.connect import CONNECTING, LOCAL_TIER_FLAGS, client_for, is_on_command_line
from tandem.cli.media import as_text, options_by_kind
from tandem.process import lifecycle
from tandem_core.api import api_keys
from tandem_core.rpc import tls

# --extra-body cannot set these, because the results assume one streamed answer for each request.
_FIXED_FIELDS = ("messages", "stream", "n")


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@flags.taking(bench_flags.LOAD, bench_flags.CONTENT)
@bench_flags.ignore_eos_option
@flags.taking(bench_flags.REPORT, flags.MEDIA_OPTIONS, (bench_flags.BASE_URL,), CONNECTING)
def bench(**settings: Any) -> None:
    """Put load on a server, and report its latency and throughput.

    Requests take their images and videos from FILES in turn. Without FILES, random ones are
    generated. Exits with 1 if no request succeeded.
    """
    from tandem.bench.report.table import table
    from tandem.bench.run import run

    lifecycle.set_up_logging("tandem", "info")
    lifecycle.interrupt_on_termination()
    workload, options = _workload(settings), _options(settings)
    json_file, plot_file = settings["result_filename"], settings["plot"]
    output_files.check(json_file, plot_file, inputs=settings["files"])
    with _connecting(settings, options) as target:
        results = run(target, workload, options, settings["metric_percentiles"])
        try:
            click.echo(output_files.as_json(results) if settings["json"] else table(results))
        finally:  # Write the files even if standard output is a closed pipe.
            output_files.write(results, json_file, plot_file)
    if results["interrupted"]:
        sys.exit(128 + signal.SIGINT)
    if not results["completed"]:
        raise click.ClickException("No request succeeded.")


def _workload(settings: Mapping[str, Any]) -> Workload:
    files = [File.at(path) for path in settings["files"]]
    file_kinds = Counter(file.kind for file in files)
    given: dict[str, Any] = {field.name: settings[field.name] for field in fields(Workload)} | {
        "files": files,
        "mix": settings["mix"] or dict(file_kinds) or {"text": 1},
        "seed": secrets.randbelow(10**9) if settings["seed"] is None else settings["seed"],
        "prompt": None if settings["prompt"] is None else as_text(settings["prompt"]),
    }
    workload = Workload(**given)
    for kind in file_kinds:
        if kind not in workload.mix:
            raise click.UsageError(f"Some FILES are {kind}s, but --mix has no {kind}.")
    for kind, count in workload.counts().items():
        if not count:
            raise click.UsageError(f"No request would be {kind}. Raise --num-prompts.")
    # The server encodes a repeated image only once, which would make the load too light.
    if 0 < file_kinds["image"] < workload.images_per_prompt:
        raise click.UsageError(f"--images-per-prompt is over the {file_kinds['image']} in FILES.")
    _refuse_flags_without_effect(workload, settings)
    return workload


def _refuse_flags_without_effect(workload: Workload, settings: Mapping[str, Any]) -> None:
    def refuse(keys: Iterable[str], needs: str) -> None:
        for key in keys:
            if is_on_command_line(key):
                raise click.UsageError(f"--{key.replace('_', '-')} needs {needs}.")

    for_images, for_videos = (
        {field.name for field, _ in options.ListFields()}
        for options in options_by_kind(settings).values()  # It also refuses bad values.
    )
    generated = workload.mix.keys() - {file.kind for file in workload.files}
    if workload.prompt is not None:
        refuse(["input_len"], "no --prompt")
    if "image" not in generated:
        refuse(["image_size"], "image in --mix, and none in FILES")
    if "video" not in generated:
        refuse(["video_size", "video_seconds"], "video in --mix, and none in FILES")
    if workload.mix.keys() == {"text"}:
        refuse([flag.key for flag in flags.MEDIA_OPTIONS], "FILES, or image or video in --mix")
    if "image" not in workload.mix:
        refuse(["images_per_prompt", *(for_images - for_videos)], "image in --mix")
    if "video" not in workload.mix:
        refuse(for_videos - for_images, "video in --mix")


def _options(settings: Mapping[str, Any]) -> Options:
    extra_body = settings["extra_body"] or {}
    for name in _FIXED_FIELDS:
        if name in extra_body:
            raise click.UsageError(f"--extra-body cannot set {name}.")
    media = {f.key: settings[f.key] for f in flags.MEDIA_OPTIONS if settings[f.key] != f.default}
    given = {**settings, "media": media, "extra_body": extra_body}
    return Options(**{field.name: given[field.name] for field in fields(Options)})


@contextmanager
def _connecting(
    settings: Mapping[str, Any], options: Options
) -> Iterator[AbstractAsyncContextManager[Target]]:
    from tandem.bench.targets import over_grpc, over_http
    from tandem.bench.targets.http_sender import HttpSender

    # If one is a flag and the other is an environment variable, the flag wins.
    is_ambiguous = is_on_command_line("base_url") == is_on_command_line("server")
    if settings["base_url"] and settings["server"] and is_ambiguous:
        raise click.UsageError("Give --base-url or --server, not both.")
    if settings["base_url"] is None or is_on_command_line("server"):
        over_grpc.check(options)
        with client_for(settings) as client:
            yield over_grpc.target(client, options)
        return
    for flag in LOCAL_TIER_FLAGS:
        if is_on_command_line(flag.key):
            raise click.UsageError(f"--{flag.name} is the server's to set, so not with --base-url.")
    if is_on_command_line("ssl_server_name"):
        raise click.UsageError("--ssl-server-name needs --server.")
    source = click.get_current_context().get_parameter_source("model")
    key, authorities = settings["api_key"], None
    if ca_file := settings["ssl_ca_certs"]:
        authorities = tls.authorities_in(Path(ca_file)).decode("ascii", "ignore")
    sender = HttpSender(
        as_text(settings["base_url"]),
        None if source is ParameterSource.DEFAULT else as_text(settings["model"]),
        api_key=api_keys.keys_in(key)[0] if key else None,
        timeout_s=options.timeout,
        authorities=authorities,
    )
    if is_on_command_line("ssl_ca_certs") and sender.url.scheme != "https":
        raise click.UsageError("--ssl-ca-certs needs a --base-url that starts with https://.")
    yield over_http.target(sender, options)
