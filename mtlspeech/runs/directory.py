"""Run directories: opening one for a job, and finding the runs under a directory."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from mtlspeech.corpora.corpus import UNNAMED_CORPUS
from mtlspeech.errors import InputError
from mtlspeech.runs.identity import (
    Identity,
    Settings,
    flatten_config,
    is_corpus_path,
    normalize_settings,
)
from mtlspeech.runs.results import OUTCOME, RESULTS, Outcome, Results
from mtlspeech.utils.console import split_overrides
from mtlspeech.utils.storage import (
    compute_fingerprint,
    open_atomic_text,
    read_record,
    remove_partial_files,
    save_record,
)

IDENTITY, CONFIG = "identity.json", "config.yaml"
CHECKPOINTS, LAST_SUFFIX = "checkpoints", "-last.ckpt"
RESTART_HINT = "choose another directory, or delete this one to start again"


def is_finished(run_directory: Path) -> bool:
    return (run_directory / RESULTS).exists()


def list_last_checkpoints(run_directory: Path) -> list[Path]:
    return list((run_directory / CHECKPOINTS).glob(f"*{LAST_SUFFIX}"))


def has_run(run_directory: Path) -> bool:
    """Return whether the directory holds a finished run, or a stopped one with a checkpoint."""
    return is_finished(run_directory) or bool(list_last_checkpoints(run_directory))


def check_stored_run(run_directory: Path, identity: Identity) -> None:
    """Raise `InputError` if the directory holds a run that this job can neither skip nor resume."""
    if not has_run(run_directory):
        return
    state = "finished" if is_finished(run_directory) else "stopped"
    prefix = f"{run_directory}: already holds a {state} run"
    if not (run_directory / IDENTITY).exists():
        raise InputError(f"{prefix}, from an earlier release", RESTART_HINT)
    stored = read_record(run_directory / IDENTITY, Identity)
    if changes := identity.list_changes(stored):
        raise InputError(f"{prefix}, but {'; '.join(changes):.300}", RESTART_HINT)
    if state == "stopped" and stored.training_version != identity.training_version:
        raise InputError(
            f"{prefix}, but another version of mtlspeech wrote its checkpoints (training_version "
            f"was {stored.training_version} and is now {identity.training_version})",
            f"finish it with that version, or delete {run_directory / CHECKPOINTS} to start again",
        )


def find_matching_run(sweep_directory: Path, identity: Identity) -> Path | None:
    """Return the sweep's run with equal settings and data, preferring a finished one.

    Its name can differ from the job's, since a name depends on how the overrides were spelled.
    """
    matches = []
    for path in sorted(sweep_directory.glob(f"*/{IDENTITY}")):
        with suppress(InputError):  # a damaged file is reported by the job that it belongs to
            if has_run(path.parent) and not identity.list_changes(read_record(path, Identity)):
                matches.append(path.parent)
    return max(matches, key=is_finished, default=None)


@contextmanager
def lock_directory(run_directory: Path) -> Iterator[None]:
    try:
        lock = FileLock(run_directory / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"{run_directory}: another job is running in this directory") from error
    with lock:
        yield


def initialize_directory(
    run_directory: Path, identity: Identity, config: Mapping[str, Any]
) -> None:
    """Remove what an interrupted job left, and save the identity and the config."""
    (run_directory / OUTCOME).unlink(missing_ok=True)
    remove_partial_files(run_directory)
    save_record(run_directory / IDENTITY, identity)
    with open_atomic_text(run_directory / CONFIG) as file:
        yaml.safe_dump(dict(config), file, allow_unicode=True, sort_keys=False)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    directory: Path
    results: Results
    settings: Settings
    """Normalized, without `seed` and `fold`. `TASK.data` names the data; `code`, the version."""
    outcome: Outcome | None
    is_current_version: bool
    """Whether a job trained now would be comparable with it."""

    @property
    def experiment(self) -> str:
        return split_overrides(self.outcome.overrides if self.outcome else []).get("experiment", "")


def find_runs(directories: Iterable[Path]) -> tuple[list[Run], dict[Path, str]]:
    """Return the finished runs under `directories`, and the status of each unfinished one."""
    runs, statuses = [], {}
    data_names: dict[str, str] = {}
    for directory in _find_run_directories(directories):
        outcome = None
        if (directory / OUTCOME).exists():
            outcome = read_record(directory / OUTCOME, Outcome)
        error = outcome.error if outcome else None
        if is_finished(directory):
            # An error beside results comes from a later job that the directory refused.
            runs.append(_read_run(directory, None if error else outcome, data_names))
        else:
            statuses[directory] = f"failed: {error}" if error else "stopped, or still running"
    return runs, statuses


def _find_run_directories(directories: Iterable[Path]) -> list[Path]:
    by_real_path: dict[Path, Path] = {}
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"{directory}: no such directory")
        files = [path for name in (RESULTS, CONFIG, OUTCOME) for path in directory.rglob(name)]
        if not files:
            raise InputError(f"{directory}: holds no runs; give a sweep directory, under outputs/")
        by_real_path |= {run.resolve(): run for run in sorted(path.parent for path in files)}
    return list(by_real_path.values())


def _read_run(directory: Path, outcome: Outcome | None, data_names: dict[str, str]) -> Run:
    """Read a finished run. `data_names` maps each corpus digest to the name of its first root."""
    results = read_record(directory / RESULTS, Results)
    try:
        config = normalize_settings(
            flatten_config(yaml.safe_load((directory / CONFIG).read_bytes()))
        )
    except (yaml.YAMLError, AttributeError) as error:
        raise InputError(f"{directory / CONFIG}: damaged; it is not a YAML mapping") from error
    paths = {key: value for key, value in config.items() if is_corpus_path(key)}
    settings = {key: value for key, value in config.items() if key not in ("seed", "fold", *paths)}
    if results.init:
        settings["init"] = results.init.weights_sha256[:8]

    if (directory / IDENTITY).exists():
        identity = read_record(directory / IDENTITY, Identity)
    else:  # the first release stored none, so its data is identified by path
        digests = {
            task: compute_fingerprint([paths[key] for key in paths if key.startswith(f"{task}.")])
            for task in results.tasks
        }
        identity = Identity(settings={}, corpora=digests, source="earlier")
    for task, digest in identity.corpora.items():
        root = paths.get(f"{task}.root") or paths.get("corpus.root") or "synthetic"
        if results.tasks[task].corpus == UNNAMED_CORPUS:  # its root is only the working directory
            root = UNNAMED_CORPUS
        name = Path(root).name.encode(errors="surrogateescape").decode(errors="replace")
        if name in data_names.values():
            name += f"@{digest[:6]}"
        settings[f"{task}.data"] = data_names.setdefault(digest, name)
    settings["code"] = identity.version_name
    return Run(directory, results, settings, outcome, identity.is_current_version)
