"""Rewrites the arguments of `tandem serve` in Tandem's own flags, before click parses them."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass, field

import click

from tandem.cli.other_servers import parsing
from tandem.cli.other_servers.conversions import Meaning
from tandem.cli.other_servers.parsing import Given, Parsed
from tandem.cli.other_servers.rules import own_flags, own_spellings
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.quantization import quantization_config

_LMDEPLOY_PORT = 23333
# These took one value in earlier releases, so MODEL may follow it.
_MAY_END_IN_MODEL = ("--allowed-media-domains", "--api-key", "--served-model-name")

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # A pasted --log-level ERROR must not hide what its neighbours mean.


@dataclass(slots=True)
class Translation:
    model: str | None = None
    flags: dict[str, object] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    needs_quantized: str = ""  # The flag that says so.

    @property
    def arguments(self) -> list[str]:
        given = {name: value for name, value in self.flags.items() if value is not False}
        written = [name if value is True else f"{name}={value}" for name, value in given.items()]
        return written if self.model is None else [*written, "--", self.model]

    def apply(self, model: str, revision: str | None = None) -> None:
        """Call this once logging is set up, and before the model is downloaded."""
        for note in self.notes:
            log.info("%s", note)
        unread = [name for name in sorted(os.environ) if name.startswith(("VLLM_", "LMDEPLOY_"))]
        if unread:
            log.info("Tandem does not read these variables: %s", ", ".join(unread))
        os.environ.update(self.variables)
        if self.needs_quantized:
            checkpoint = Checkpoint.find(model, weights=False, revision=revision)
            if not quantization_config(checkpoint.config, checkpoint.text_config):
                raise StartupError(
                    f"{self.needs_quantized} names a format, but {model} is not quantized. Serve a "
                    "checkpoint in that format, or leave the flag out."
                )


class TranslatingCommand(click.Command):
    """Puts the Translation in the context's `obj`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        parsed = parsing.parse(args)
        if parsed.asks_for_help or ctx.resilient_parsing:  # The second is for shell completion.
            return super().parse_args(ctx, ["--help"] if parsed.asks_for_help else args)
        ctx.obj = translate(parsed)
        for name, value in ctx.obj.flags.items():
            if value is False:  # A --no- form also overrides the flag's variable.
                os.environ.pop(own_flags()[name].variable, None)
        return super().parse_args(ctx, ctx.obj.arguments)


def translate(parsed: Parsed) -> Translation:
    """Raises one UsageError with every flag that cannot be used."""
    result, defaults = Translation(), {}
    _add_configs(parsed)
    names_model = any(each.rule.name == "--model" for each in parsed.given)
    is_lmdeploy = (
        parsed.positional[:1] == ["api_server"] and len(parsed.positional) + names_model > 1
    )
    if is_lmdeploy:
        del parsed.positional[0]
        defaults["--port"] = _LMDEPLOY_PORT
    result.model = _take_model(parsed)
    # As in every parser, a flag's last value wins, and its earlier ones are not even checked.
    for given in {each.rule.name: each for each in parsed.given}.values():
        try:
            meaning = _meaning_of(given, result.model)
        except (ValueError, click.BadParameter) as error:
            parsed.problems.append((given.spelling, str(error)))
            continue
        for name in meaning.flags.keys() & result.flags.keys():
            if meaning.flags[name] != result.flags[name]:
                parsed.notes.append((given.spelling, f"It replaces the earlier value of {name}"))
        result.flags |= meaning.flags
        result.variables |= meaning.variables
        defaults |= meaning.defaults  # type: ignore[arg-type]
        if meaning.needs_quantized:
            result.needs_quantized = given.spelling
        if meaning.note:
            parsed.notes.append((given.spelling, meaning.note))
    _check_pairs(parsed)
    if parsed.problems:
        lines = "\n".join(f"  {line}" for line in _by_sentence(parsed.problems))
        raise click.UsageError(f"Tandem cannot start with these arguments:\n{lines}")

    def is_unset(name: str) -> bool:
        return name not in result.flags and not os.environ.get(own_flags()[name].variable)

    if is_lmdeploy and is_unset("--port"):
        parsed.notes.append(("api_server", f"The port is {_LMDEPLOY_PORT}, as in LMDeploy"))
    is_pasted = parsed.notes or any(each.spelling not in own_spellings() for each in parsed.given)
    if is_pasted and is_unset("--host"):
        listening = "Without it, only this machine can connect. vLLM and LMDeploy use 0.0.0.0"
        parsed.notes.append(("--host", listening))
    result.flags |= {name: value for name, value in defaults.items() if is_unset(name)}
    result.notes = _by_sentence(parsed.notes)
    return result


def _check_pairs(parsed: Parsed) -> None:
    """Finds flags that Tandem can honour alone, but not together."""
    given = {each.rule.name: each for each in parsed.given}
    adapters = given.get("--lora-modules") or given.get("--adapters")
    if adapters and given.keys() & {"--served-model-name", "--adapter"}:
        problem = "Tandem serves only the merged model. Use --adapter, and name that model with"
        parsed.problems.append((adapters.spelling, f"{problem} --served-model-name"))
    tokenizer, model = given.get("--tokenizer-revision"), given.get("--revision")
    if tokenizer and tokenizer.value != (model.value if model else "main"):
        parsed.problems.append((tokenizer.spelling, "Tandem takes all files from --revision"))


def _add_configs(parsed: Parsed) -> None:
    """A file's flags go first, so that the command line wins."""
    for given in [each for each in reversed(parsed.given) if each.rule.name == "--config"]:
        config = parsing.parse_config(given.value)
        if any(each.rule.name == "--config" for each in config.given):
            config.problems.append(("--config", "One file cannot name another"))
        if parsed.positional not in ([], ["api_server"]):
            config.given = [each for each in config.given if each.rule.name != "--model"]
        parsed.given[:0] = config.given
        parsed.problems += config.problems
        parsed.notes += config.notes


def _take_model(parsed: Parsed) -> str | None:
    flagged = [each.value for each in parsed.given if each.rule.name == "--model"]
    models = list(dict.fromkeys([*parsed.positional, *flagged[-1:]]))
    if len(models) > 1:
        problem = f"There must be one, but {len(models)} arguments are not the value of any flag"
        parsed.problems.append(("MODEL", f"{problem}. Put quotes around a value that has spaces"))
    if models:
        return models[0]
    lists = [each for each in parsed.given if each.rule.name in _MAY_END_IN_MODEL]
    if unclear := [each for each in lists if len(each.value) > 1]:
        if sum(len(each.value) - 1 for each in unclear) == 1:
            return str(unclear[0].value.pop())
        if not os.environ.get("TANDEM_MODEL"):
            problem = "Its last value could be MODEL. Put MODEL before the flags"
            parsed.problems += [(each.spelling, problem) for each in unclear]
    return None


def _meaning_of(given: Given, model: str | None) -> Meaning:
    if given.rule.accepts_model and given.value == model:
        return Meaning(note="Tandem works that way already")
    meaning = given.rule.convert(given.value)
    for name, value in meaning.flags.items():  # click would stop at the first bad value.
        if not isinstance(value, bool):
            click.types.convert_type(own_flags()[name].type).convert(str(value), None, None)
    return meaning


def _by_sentence(pairs: list[tuple[str, str]]) -> list[str]:
    """Returns a line for each sentence, with all the flags that it is about."""
    names = defaultdict(list)
    for name, sentence in dict.fromkeys(pairs):
        names[sentence if sentence.endswith((".", "?")) else f"{sentence}."].append(name)
    return [f"{', '.join(each)}: {sentence}" for sentence, each in names.items()]
