"""`KEY=VALUE` overrides: passing them to Hydra, parsing them, and naming a run after them."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, cast

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import MarkedYAMLError

from mtlspeech.config import get_default_cache_directory
from mtlspeech.errors import InputError
from mtlspeech.utils.console import split_overrides
from mtlspeech.utils.storage import compute_fingerprint

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has conf/ inside the package; a checkout has it beside the package.
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
MAX_RUN_NAME_BYTES = 200
# Keys that need no `+`, although conf/ cannot list them all.
OPEN_KEY = re.compile(
    r"\+*(net\.(_target_|args)|[\w-]+\.(type|loss)|(callbacks|logger)\.[\w-]+)[.=]"
)


def is_path_key(key: str) -> bool:
    return re.fullmatch(r"\+{0,2}([\w.-]*[._])?(root|alignments|dir|init)", key) is not None


def normalize_override(argument: str) -> str:
    """Return a command-line argument as Hydra needs it: quoted, and with `++` on an open key."""
    if OPEN_KEY.match(argument):
        argument = "++" + argument.lstrip("+")
    return quote_override(argument)


def quote_override(argument: str) -> str:
    """Quote a path, whose brackets and non-ASCII letters Hydra would reject and commas sweep over.

    Any other value keeps its commas and brackets, and only its non-ASCII words are quoted.
    """
    key, equals, value = argument.partition("=")
    is_quoted = re.fullmatch(r"(['\"]).*\1", value)
    if not equals or is_quoted or value == "null" or key.startswith("-"):
        return argument
    is_directory = key == "feat.model" and (value.startswith("~") or Path(value).is_dir())
    if is_path_key(key) or is_directory or (key.endswith("labels") and not value.isascii()):
        return f"{key}={_quote_text(value)}"
    if re.search(r"['\"{]", value):
        return argument
    words = re.split(r"(\s*[][,]\s*)", value)
    return f"{key}={''.join(word if word.isascii() else _quote_text(word) for word in words)}"


def _quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Return the nested values of `arguments`, for a command that is not a Hydra application."""
    values = OmegaConf.create()
    try:
        quoted_arguments = list(map(quote_override, arguments))
        for override in OverridesParser.create().parse_overrides(quoted_arguments):
            if override.is_sweep_override():
                raise InputError(f"{override.input_line}: put a list in [brackets]")
            OmegaConf.update(values, override.key_or_group, override.value())
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(format_hydra_error(error)) from error
    return cast(dict[str, Any], OmegaConf.to_container(values))


def format_hydra_error(error: Exception) -> str:
    """Return a Hydra or OmegaConf error as one line, without the search path."""
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, MarkedYAMLError) and (mark := error.problem_mark):
        return f"{mark.name}, line {mark.line + 1}: {error.problem}"
    if isinstance(error, OverrideParseException):
        return f"{error.override}: not a valid KEY=VALUE ({first_line})"
    if isinstance(error, MissingConfigException) and error.options:
        override = str(error.missing_cfg_file).replace("/", "=")
        return f"{override}: should be one of {', '.join(error.options)}"
    if unknown_key := re.match(r"Could not override '(.*?)'", first_line):
        return f"{unknown_key[1]}: no such setting; --help lists them"
    if sweep := re.match(r"Ambiguous value for argument '(.*)'", first_line):
        return f"{sweep[1]}: add -m to sweep over the values, or put a list in [brackets]"
    return first_line


def get_cache_directory(config: DictConfig) -> Path:
    if config.cache_dir:
        return Path(str(config.cache_dir)).expanduser()
    return get_default_cache_directory()


def reject_shadowed_files(hydra_config: HydraConf) -> None:
    """Raise `InputError` where Hydra silently chose a built-in file over a user's of that name."""
    sources = hydra_config.runtime.config_sources
    directories = [Path(source.path) for source in sources if source.provider == "command-line"]
    choices = [f"{group}/{choice}" for group, choice in hydra_config.runtime.choices.items()]
    for directory, name in product(directories, [str(hydra_config.job.config_name), *choices]):
        custom, built_in = directory / f"{name}.yaml", CONFIG_DIRECTORY / f"{name}.yaml"
        if custom.exists() and built_in.exists() and custom.read_bytes() != built_in.read_bytes():
            raise InputError(f"{custom}: hidden by the built-in file of that name; rename it")


def build_run_name(words: Sequence[str], keys: Container[str]) -> str:
    """Return a directory name from `words`, which represent `keys`, and the other overrides."""
    overrides = split_overrides(HydraConfig.get().overrides.task)
    others = {key: overrides[key] for key in sorted(overrides) if key not in keys}
    words = [*words, *(f"{key}-{value}" for key, value in others.items() if not is_path_key(key))]
    name = re.sub(r"[^\w.]+", "-", "_".join(words).replace("[", "").replace("]", ""))
    if not others:
        return name
    truncated_name = name.encode()[:MAX_RUN_NAME_BYTES].decode(errors="ignore")
    return f"{truncated_name}_{compute_fingerprint(others)[:6]}"


def register_resolver(name: str, resolver: Callable[..., str]) -> None:
    """Define `${name:}`. Only commands call this, since resolvers are global to the process."""
    OmegaConf.register_new_resolver(name, resolver, replace=True)


def format_group_choices(*groups: str) -> str:
    """List the choices of `groups` for a command's help. Hydra's list mixes both commands."""
    lines = []
    for group in groups:
        choices = sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))
        lines.append(f"{group}: {', '.join(choices)}")
    return "\n".join(lines)
