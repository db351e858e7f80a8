"""From Hydra's composed config to a validated `TrainConfig`, and to the name of its run."""

import inspect
import json
import re
from collections.abc import Callable, Container, Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from mtlspeech.cli.overrides import (
    CONFIG_DIRECTORY,
    build_run_name,
    format_hydra_error,
    get_cache_directory,
)
from mtlspeech.config import (
    AugmentConfig,
    NetConfig,
    Source,
    TaskConfig,
    TrainConfig,
    TrainerConfig,
    get_source_type,
)
from mtlspeech.corpora.demo import get_demo_root
from mtlspeech.corpora.files import resolve_path
from mtlspeech.corpora.readers import build_reader
from mtlspeech.corpora.readers.base import Reader
from mtlspeech.corpora.readers.rows import build_rows_reader
from mtlspeech.corpora.splits import SplitMethod
from mtlspeech.errors import InputError, validate_config
from mtlspeech.features.base import get_frontend_class
from mtlspeech.models.card import ModelCard, find_model_directory, read_card
from mtlspeech.registry import ComponentSpec
from mtlspeech.runs.identity import find_ineffective_keys, flatten_config
from mtlspeech.tasks.base import DEFAULT_TYPE

ConfigSection = dict[str, Any]
ReaderBuilder = Callable[[ConfigSection], Reader]

DEFAULT_CORPORA = {"phoneme": "timit", "emotion": "iemocap"}
# The keys of a task's section that do not belong to its first corpus.
TASK_KEYS = TaskConfig.model_fields.keys() - {"sources"}
# The keys that a new task takes from its template section, unless it sets them.
TEMPLATE_KEYS = TASK_KEYS - {"type", "weight", "class_weights", "loss"}
# Keys of `predict`'s JSON output and of the ONNX graph.
RESERVED_TASK_NAMES = ("path", "waveform")
# With any of these a run would lose its files, or report scores on part of the test data.
RESERVED_TRAINER_KEYS = {
    "enable_checkpointing",
    "fast_dev_run",
    "limit_test_batches",
    "overfit_batches",
    "plugins",
    "use_distributed_sampler",
}
# Trainer arguments that a top-level key replaces.
REPLACED_TRAINER_KEYS = {
    "accumulate_grad_batches": "accumulate_batches",
    "callbacks": "callbacks.NAME._target_",
    "gradient_clip_algorithm": "gradient_clip",
    "gradient_clip_val": "gradient_clip",
    "logger": "logger",
}
NET_PRESETS = {"dense": "wsprop3"}  # where no preset has the trunk's name
# Each is the name of a package and of the extra that installs it.
LOGGER_EXTRAS = {"WandbLogger": "wandb", "MLFlowLogger": "mlflow"}


def read_config(
    composed: DictConfig, overrides: Container[str], data: Mapping[str, Any] | None = None
) -> tuple[TrainConfig, dict[str, Any]]:
    """Return the validated config, and the resolved values that `config.yaml` stores.

    `overrides` holds the dotted keys that the user set. `data` maps a task to rows that replace
    its corpus.
    """
    composed = composed.copy()
    cache_directory = get_cache_directory(composed)
    if is_demo := not data and uses_demo(composed):
        for task, corpus in DEFAULT_CORPORA.items():
            composed[task].root = str(get_demo_root(cache_directory, corpus))
    new_defaults = dict(composed.demo) if is_demo else {}
    initial_card = None
    if composed.init is not None:
        composed.init = str(resolve_path(str(composed.init)))
        initial_card = read_card(Path(composed.init), ModelCard)
        new_defaults["net.hidden"] = initial_card.networks[0].hidden
        new_defaults["net.context"] = initial_card.context
        _inherit_frontend(composed, initial_card, overrides)
    _replace_defaults(composed, new_defaults, overrides)

    try:
        values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {format_hydra_error(error)}") from error
    del values["demo"]
    if "experiment" in values:
        raise InputError("experiment: its file should start with the line `# @package _global_`")
    sections = {
        name: values.pop(name)
        for name, section in list(values.items())
        if isinstance(section, dict) and "corpus" in section
    }
    _check_task_names(values["tasks"], sections, overrides)
    reader_builders = {
        name: partial(
            build_rows_reader,
            rows,
            location=f"data[{name!r}]",
            audio_directory=cache_directory / "audio",
        )
        for name, rows in (data or {}).items()
    }
    tasks = {
        name: _build_task_config(name, sections, overrides, reader_builders.get(name))
        for name in values["tasks"]
    }
    fields = {
        "tasks": tasks,
        "net": _build_net_config(values["net"]),
        "feat": get_frontend_class(values["feat"].get("name")).from_config(
            values["feat"], overrides
        ),
        "trainer": values["trainer"] or {},
        "logger": values.pop("logger", None) or {},
        "demo": is_demo,
        "cache_dir": cache_directory,
    }
    config = validate_config(TrainConfig, values | fields)

    if unknown_tasks := set(config.net.without_dropout) - set(sections):
        raise InputError(f"net.without_dropout: there is no task {min(unknown_tasks)}")
    _check_augmentation(config)
    _check_trainer_keys(config.trainer)
    _check_components(config)
    if initial_card:
        check_trunk_fits(initial_card, config)

    values["feat"] = config.feat.get_config_values()
    values["net"]["kind"] = config.net.kind
    values["logger"] = fields["logger"]
    return config, values | {name: dump_task_config(task) for name, task in tasks.items()}


def list_ineffective_overrides(values: Mapping[str, Any], overrides: Container[str]) -> list[str]:
    """Return a warning for each override that changes a default but has no effect."""
    settings = flatten_config(values)
    return [
        f"{key}={settings[key]}: has no effect {condition}"
        for key, condition in find_ineffective_keys(settings).items()
        if key in overrides and key in settings and settings[key] != _get_default(key)
    ]


def uses_demo(composed: DictConfig) -> bool:
    """Return whether a built-in task is to train, and both have their default corpus with no root.

    An empty environment variable counts as no root. An empty root in an override is probably an
    unset shell variable, so it must not start the demo.
    """

    def has_default_corpus(task: str) -> bool:
        section = composed.get(task)
        if not isinstance(section, DictConfig) or section.get("corpus") != DEFAULT_CORPORA[task]:
            return False
        root = section.get("root")
        is_unset = root is None or (root == "" and OmegaConf.is_interpolation(section, "root"))
        return is_unset and not section.get("pool")

    tasks = composed.tasks if OmegaConf.is_list(composed.tasks) else []
    trains_built_in_task = any(task in tasks for task in DEFAULT_CORPORA)
    return trains_built_in_task and all(map(has_default_corpus, DEFAULT_CORPORA))


def format_run_name(_root_: DictConfig) -> str:
    """Return the name of a job's directory. OmegaConf passes the config as `_root_`."""
    groups, keys = ("net", "feat"), ("dropout", "fold", "seed")
    words = ["synthetic"] if uses_demo(_root_) else []
    words += [str(OmegaConf.select(_root_, f"{group}.name")) for group in groups]
    words += [f"{key}{_root_.get(key)}" for key in keys]
    return build_run_name(words, groups + keys)


@cache
def _load_defaults() -> DictConfig:
    return cast(DictConfig, OmegaConf.load(CONFIG_DIRECTORY / "train.yaml"))


def _get_default(key: str) -> Any:
    return OmegaConf.select(_load_defaults(), key)


def _replace_defaults(
    composed: DictConfig, values: Mapping[str, Any], overrides: Container[str]
) -> None:
    """Assign `values` to the keys that neither an override nor a chosen config file has changed."""
    for key, value in values.items():
        if key not in overrides and OmegaConf.select(composed, key) == _get_default(key):
            OmegaConf.update(composed, key, value, merge=False)


def _check_task_names(
    names: object, sections: Mapping[str, ConfigSection], overrides: Container[str]
) -> None:
    if (
        not isinstance(names, list)
        or not names
        or not all(name in list(sections) and names.count(name) == 1 for name in names)
    ):
        raise InputError(
            f"tasks={names}: should list one or more of [{','.join(sections)}], once each; "
            "a new task needs +NAME.corpus=csv +NAME.root=FILE"
        )
    for name in names:
        if not re.fullmatch(r"[\w-]{1,60}", str(name)):  # it becomes part of file names
            raise InputError(f"tasks: the name {name!r} should be 1 to 60 letters, digits, _ or -")
        if name in RESERVED_TASK_NAMES:
            raise InputError(f"tasks: the name {name!r} is reserved")
    new_tasks = sections.keys() - DEFAULT_CORPORA
    if new_tasks and "tasks" not in overrides and names == list(DEFAULT_CORPORA):
        name = min(new_tasks)
        raise InputError(f"{name}: not in tasks; add tasks=[{','.join([*names, name])}]")


def _build_task_config(
    name: str,
    sections: Mapping[str, ConfigSection],
    overrides: Container[str],
    build_data_reader: ReaderBuilder | None,
) -> TaskConfig:
    """Validate a task's section: `TASK_KEYS`, its first corpus's keys, and its `pool` of others."""
    task_values = {key: value for key, value in sections[name].items() if key in TASK_KEYS}
    corpus_values = {key: value for key, value in sections[name].items() if key not in TASK_KEYS}
    pool = corpus_values.pop("pool", None) or {}
    if not isinstance(pool, dict) or not all(isinstance(member, dict) for member in pool.values()):
        raise InputError(f"{name}.pool: should name corpora, as in +{name}.pool.emodb.root=PATH")
    first = _build_source({"split": "speaker"} | corpus_values, f"{name}.", build_data_reader)
    inherited: ConfigSection = {"split": first.split}
    if first.reader.has_explicit_classes:
        inherited["classes"] = first.reader.classes
    sources = [first] + [
        _build_source({"corpus": key} | inherited | member, f"{name}.pool.{key}.")
        for key, member in pool.items()
    ]
    type_class = get_source_type(str(task_values.get("type", DEFAULT_TYPE)), first)
    template = sections.get(type_class.template_section, {})
    values = {key: template[key] for key in TEMPLATE_KEYS & template.keys()} | task_values
    template_metric = _get_default(f"{type_class.template_section}.metric")
    if values.get("metric") == template_metric and f"{name}.metric" not in overrides:
        values["metric"] = type_class.default_metric
    return validate_config(TaskConfig, values | {"sources": sources}, f"{name}.")


def _build_source(
    values: ConfigSection, prefix: str, build_data_reader: ReaderBuilder | None = None
) -> Source:
    corpus, split = str(values.pop("corpus")), values.pop("split")
    try:
        split_method: SplitMethod = TypeAdapter(SplitMethod).validate_python(split)
    except ValidationError as error:
        raise InputError.from_validation(error, prefix=f"{prefix}split") from error
    reader = (
        build_data_reader(values) if build_data_reader else build_reader(corpus, values, prefix)
    )
    return Source(reader, split_method, prefix)


def dump_task_config(task: TaskConfig) -> ConfigSection:
    """Return the section that would give `task`, with every default filled in."""

    def dump_source(source: Source) -> ConfigSection:
        reader_values = source.reader.model_dump(mode="json")
        return {"corpus": source.reader.name, **reader_values, "split": source.split}

    first, *others = task.sources
    pool = {source.prefix.partition(".pool.")[2][:-1]: dump_source(source) for source in others}
    return dump_source(first) | task.model_dump(exclude={"sources"}) | {"pool": pool}


def _build_net_config(section: ConfigSection) -> NetConfig:
    """Validate the `net` section, with `_target_` and `args` gathered into `custom_trunk`."""
    fields = dict(section)
    trunk = {key: value for key in ("_target_", "args") if (value := fields.pop(key, None))}
    if trunk or fields.get("kind") == "custom":
        fields["custom_trunk"] = validate_config(ComponentSpec, trunk, "net.")
    return validate_config(NetConfig, fields, "net.")


def _check_augmentation(config: TrainConfig) -> None:
    has_sequences = any(config.get_sampling_unit(task) != "frame" for task in config.tasks)
    requirements = (
        ("net=conv", has_sequences, config.augment.enabled_keys),
        ("feat=mspec", config.feat.layout.band_centers is not None, config.augment.spectral),
    )
    defaults = AugmentConfig().model_dump()
    for requirement, is_met, keys in requirements:
        if keys and not is_met:
            remedy = " ".join(f"augment.{key}={json.dumps(defaults[key])}" for key in keys)
            raise InputError(f"augment: needs {requirement}; or add {remedy}")


def _check_trainer_keys(trainer: TrainerConfig) -> None:
    """Check the keys that `TrainerConfig` does not declare against the signature of `Trainer`."""
    for key in sorted(trainer.lightning_options.keys() - TrainerConfig.model_fields.keys()):
        if key in RESERVED_TRAINER_KEYS:
            raise InputError(f"trainer.{key}: cannot be set; a run's results depend on it")
        if key in REPLACED_TRAINER_KEYS:
            raise InputError(f"trainer.{key}: cannot be set; use {REPLACED_TRAINER_KEYS[key]}")
        from lightning.pytorch import Trainer  # slow to import, and seldom needed here

        if key not in inspect.signature(Trainer).parameters:
            raise InputError(f"trainer.{key}: no such argument of Lightning's Trainer")


def _check_components(config: TrainConfig) -> None:
    """Import each `_target_`, so that a missing class or package fails before any work."""
    for name, spec in config.logger.items():
        extra = LOGGER_EXTRAS.get(spec.target.rpartition(".")[2])
        if extra and not find_spec(extra):
            raise InputError(f"logger={name}: needs an extra: pip install '.[{extra}]'")
    specs = {
        "net": config.net.custom_trunk,
        **{f"{name}.loss": task.loss for name, task in config.tasks.items()},
        **{f"logger.{name}": spec for name, spec in config.logger.items()},
        **{f"callbacks.{name}": spec for name, spec in config.callbacks.items()},
    }
    for key, component in specs.items():
        if component:
            component.import_class(key)


def _inherit_frontend(
    composed: DictConfig, initial_card: ModelCard, overrides: Container[str]
) -> None:
    """Select the initial model's encoder, if `feat` is of its family and names no other model."""
    frontend = initial_card.frontend
    if frontend.name != composed.feat.name or "feat.model" in overrides:
        return
    for key, value in frontend.get_init_overrides(
        find_model_directory(Path(composed.init))
    ).items():
        if f"feat.{key}" not in overrides:
            composed.feat[key] = value


def check_trunk_fits(initial_card: ModelCard, config: TrainConfig) -> None:
    """Raise `InputError`, naming the required overrides, if the initial weights do not fit."""
    network, net = initial_card.networks[0], config.net
    expected = initial_card.frontend.get_compatibility_values()
    actual = config.feat.get_compatibility_values()
    if expected["name"] != actual["name"]:
        required = [f"feat={expected['name']}"]
    else:
        required = [
            f"feat.{key}={value}" for key, value in expected.items() if actual[key] != value
        ]
    if (trunk := network.custom_trunk) and trunk != net.custom_trunk:
        required.append(f"net._target_={trunk.target}")
        required += [f"net.args.{key}={value}" for key, value in trunk.args.items()]
    elif network.kind != net.kind:
        required.append(f"net={NET_PRESETS.get(network.kind, network.kind)}")
    elif not required and network.channels != config.channels:
        required.append(f"net.channels={network.channels}")
    if network.hidden != net.hidden:
        required.append(f"net.hidden={network.hidden}")
    if initial_card.context != net.context:
        required.append(f"net.context={initial_card.context}")
    if not required:
        return
    hint = ""
    if network.kind == "conv":
        recipe = initial_card.frontend.recipe
        hint = f"if it came from experiment={recipe}, add that instead, to keep its heads"
    arguments = " ".join(required).replace(", ", ",")
    raise InputError(f"init={config.init}: its weights need {arguments}", hint)
