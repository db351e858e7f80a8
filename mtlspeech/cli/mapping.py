"""Composing a training job from Python values, without changing Hydra's global state."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from mtlspeech.cli.compose import DEFAULT_CORPORA, TASK_KEYS, dump_task_config
from mtlspeech.cli.job import Job
from mtlspeech.cli.overrides import (
    CONFIG_DIRECTORY,
    format_hydra_error,
    is_path_key,
    parse_overrides,
)
from mtlspeech.config import TrainConfig
from mtlspeech.errors import InputError

# In a nested mapping, `net` cannot be both a choice and a section, so these keys also choose.
CHOICE_KEYS = {
    "net": "net.name",
    "feat": "feat.name",
    "phoneme": "phoneme.corpus",
    "emotion": "emotion.corpus",
}
SEARCH_PATH_KEY = "hydra.searchpath"
# The keys that Hydra handles, by selecting config files.
HYDRA_KEYS = (*CHOICE_KEYS, "experiment", "logger", SEARCH_PATH_KEY)
# The keys of a task's section that still apply when rows replace its corpus.
ROWS_KEYS = {*TASK_KEYS, "split", "pool", "labels", "columns"}


def build_job(
    config: TrainConfig | Mapping[str, Any], run_directory: Path, data_tasks: Sequence[str]
) -> Job:
    """Return the job that `train` would compose. `data_tasks` names the tasks that have rows."""
    if isinstance(config, TrainConfig):
        config = _dump_config(config)
    if not isinstance(config, Mapping):
        raise InputError(f"config={config!r}: should be a mapping of keys, or a TrainConfig")
    overrides = _flatten_overrides(config)
    composed = _compose_overrides(overrides)
    if data_tasks:
        _add_data_tasks(composed, overrides, data_tasks)
    return Job(composed, overrides, run_directory)


def _dump_config(config: TrainConfig) -> dict[str, Any]:
    """Return the fields that were set, under the command line's keys."""
    values = config.model_dump(exclude_unset=True, exclude={"tasks", "demo"})
    if "net" in values:
        values["net"] = config.net.model_dump()
        values["net"] |= values["net"].pop("custom_trunk") or {}
    if "feat" in values:
        values["feat"] = config.feat.get_config_values()
    for name, task in config.tasks.items():
        values.setdefault("tasks", []).append(name)
        values[name] = dump_task_config(task)
        if config.demo and name in DEFAULT_CORPORA:
            values[name]["root"] = None
    return values


def _flatten_overrides(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a mapping with dotted or nested keys as plain values by dotted key."""

    def iterate_items(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.items():
            key = prefix + str(name).lstrip("+")
            # The keys of `labels` are data, and can contain dots.
            if isinstance(value, Mapping) and not key.endswith(".labels"):
                yield from iterate_items(value, f"{key}.")
            elif isinstance(value, str) and _is_override_syntax(key, value):
                yield key, parse_overrides([f"value={value}"])["value"]
            else:
                yield key, _convert_value(key, value)

    return dict(iterate_items(config, ""))


def _is_override_syntax(key: str, text: str) -> bool:
    """Return whether `text` is a list or null, spelled as on the command line."""
    return text == "null" or (not is_path_key(key) and bool(re.fullmatch(r"\[.*\]", text)))


def _convert_value(key: str, value: Any) -> Any:
    if hasattr(value, "tolist"):  # a NumPy or torch scalar or array
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: _convert_value(key, item) for name, item in value.items()}
    if isinstance(value, Sequence):
        return [_convert_value(key, item) for item in value]
    raise InputError(f"{key}={value!r}: should be a number, string, path, list, mapping or None")


def _compose_overrides(overrides: Mapping[str, Any]) -> DictConfig:
    choices = {
        group: overrides[key]
        for group, key in CHOICE_KEYS.items()
        if (CONFIG_DIRECTORY / group / f"{overrides.get(key)}.yaml").exists()
    }
    choices |= {key: overrides[key] for key in HYDRA_KEYS if overrides.get(key)}
    arguments = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in choices.items()]
    # A user's config files can change between calls, so their result is not cached.
    compose = _run_hydra.__wrapped__ if SEARCH_PATH_KEY in overrides else _run_hydra
    composed = cast(DictConfig, OmegaConf.create(compose(*arguments)))
    for key, value in overrides.items():
        if key not in HYDRA_KEYS:
            try:
                OmegaConf.update(composed, key, value, merge=False)
            except (OmegaConfBaseException, ValueError) as error:
                raise InputError(f"{key}={value}: {format_hydra_error(error)}") from error
    return composed


def _add_data_tasks(composed: DictConfig, overrides: dict[str, Any], names: Sequence[str]) -> None:
    """Give each named task the `rows` corpus, and choose `tasks` unless the user has."""
    for name in names:
        if not isinstance(name, str) or name in (*TrainConfig.model_fields, "experiment"):
            raise InputError(f"data[{name!r}]: not a valid task name; choose another")
        section = composed.get(name) or OmegaConf.create()
        # The other defaults belong to the replaced corpus. The user's keys stay, to be validated.
        user_keys = {key.split(".")[1] for key in overrides if key.startswith(f"{name}.")}
        keys = (ROWS_KEYS | user_keys) - {"corpus", "root"}
        composed[name] = {"corpus": "rows"} | {key: section[key] for key in section if key in keys}
    if "tasks" not in overrides and composed.tasks == list(DEFAULT_CORPORA):
        composed.tasks = overrides["tasks"] = [
            name for name in map(str, composed) if name in names or _has_corpus(composed, name)
        ]
    for name in names:
        if OmegaConf.is_list(composed.tasks) and name not in composed.tasks:
            raise InputError(f"data[{name!r}]: not in tasks={composed.tasks}; add it there")


def _has_corpus(composed: DictConfig, name: str) -> bool:
    """Return whether the section `name` has a corpus other than a built-in task's default.

    `TIMIT_ROOT` and `IEMOCAP_ROOT` do not count, so that the environment cannot add a task.
    """
    if name not in DEFAULT_CORPORA:
        return isinstance(composed[name], DictConfig) and "corpus" in composed[name]
    section = composed[name]
    has_root = not OmegaConf.is_interpolation(section, "root") and section.root is not None
    return has_root or section.corpus != DEFAULT_CORPORA[name]


@cache
def _run_hydra(*arguments: str) -> str:
    """Return the composed config as YAML.

    Hydra keeps its state in singletons and replaces OmegaConf resolvers. The caller, or another
    thread, may be using both, so it runs in a child process.
    """
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    if process.returncode:
        raise InputError(process.stderr.strip().rpartition("\n")[2])
    return process.stdout


def _print_composed_config(arguments: list[str]) -> None:
    try:
        with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
            composed = hydra.compose("train", arguments, return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        sys.exit(format_hydra_error(error))
    OmegaConf.set_struct(composed, False)
    hydra_config = composed.pop("hydra")
    if hydra_config.mode == RunMode.MULTIRUN:
        experiment = hydra_config.runtime.choices.experiment
        sys.exit(f"experiment={experiment}: is a sweep; call train_model once for each job")
    print(OmegaConf.to_yaml(composed))


if __name__ == "__main__":
    _print_composed_config(sys.argv[1:])
