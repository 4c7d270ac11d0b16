"""The `tandem` command. A subcommand imports heavy libraries only when it runs."""

import signal
import sys
from typing import Any

import click

from tandem.cli.ask import ask
from tandem.cli.batch import batch
from tandem.cli.bench import bench
from tandem.cli.export import export
from tandem.cli.inspect import inspect
from tandem.cli.serve import serve
from tandem.cli.summarize import summarize
from tandem.cli.tiers import decoder, encoder, gateway
from tandem.cli.verify import verify
from tandem.cli.watch import watch
from tandem_core import __version__
from tandem_core.errors import StartupError, TandemError


class _Commands(click.Group):
    """Shows Tandem's own errors without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (StartupError, TandemError) as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            click.echo(err=True)
            sys.exit(128 + signal.SIGINT)


@click.group(
    cls=_Commands,
    commands=[
        serve,
        ask,
        batch,
        watch,
        summarize,
        export,
        bench,
        inspect,
        verify,
        gateway,
        encoder,
        decoder,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def commands() -> None:
    """Serve vision-language models, and ask them about images and videos.

    Every flag can also be set in the environment: --max-model-len is TANDEM_MAX_MODEL_LEN.
    """
