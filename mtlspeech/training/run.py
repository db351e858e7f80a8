"""One job: train a network for each group of tasks, test it, and write the run directory."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from matplotlib.figure import Figure

from mtlspeech.config import TrainConfig
from mtlspeech.errors import InputError
from mtlspeech.models.card import (
    ModelCard,
    NetworkCard,
    Normalisation,
    TaskCard,
    build_corpus_cards,
)
from mtlspeech.models.model import Model
from mtlspeech.models.network import Network
from mtlspeech.registry import ComponentSpec
from mtlspeech.reporting.figures import plot_confusions
from mtlspeech.runs.directory import CHECKPOINTS
from mtlspeech.runs.predictions import SPLITS_FILE, save_predictions, save_splits
from mtlspeech.runs.results import Curves, Init, Results, TaskResult, describe_machine, save_curves
from mtlspeech.tasks.data import Task
from mtlspeech.training.fit import Fit, FitResult, count_epoch_steps
from mtlspeech.training.loggers import TENSORBOARD_DIRECTORY, build_loggers, log_results
from mtlspeech.training.preparation import select_device
from mtlspeech.training.trainer import isolate_process_state
from mtlspeech.training.warm_start import (
    check_test_speakers,
    copy_initial_weights,
    hash_training_audio,
    load_initial_model,
)
from mtlspeech.utils.devices import CPU, seed_generators


def train_and_test(
    tasks: Sequence[Task],
    config: TrainConfig,
    run_directory: Path,
    *,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[Callback] = (),
) -> None:
    """Write a finished run, with `results.json` last. A process other than rank 0 only trains."""
    is_global_zero = config.trainer.is_global_zero
    initial_model = None
    if config.init:
        initial_model = load_initial_model(config.init, config.net.custom_trunk)
        arguments = initial_model, config.init, config.allow_known_speakers
        tasks = [check_test_speakers(task, *arguments) for task in tasks]
    if is_global_zero:
        _start_run(tasks, run_directory)
    model = Model(build_model_card(tasks, config), [], hash_training_audio(tasks, initial_model))
    step_count = count_epoch_steps(tasks, config)
    fit_results: dict[str, FitResult] = {}
    kept_heads: list[str] = []
    with isolate_process_state(select_device(config.trainer)):
        loggers = [*build_loggers(config.logger, run_directory), *loggers]
        callback_states = copy.deepcopy([callback.state_dict() for callback in callbacks])
        for network_card in model.card.networks:
            if model.networks:  # a best score must not carry over to the next separate network
                for callback, state in zip(callbacks, callback_states, strict=True):
                    callback.load_state_dict(copy.deepcopy(state))
            seed_generators(config.run_seed, CPU)
            model.networks.append(network := Network(model.card, network_card))
            if initial_model:
                kept_heads += copy_initial_weights(initial_model, model.card, network_card, network)
            fit = Fit(
                network,
                [task for task in tasks if task.name in network.tasks],
                step_count,
                config,
                run_directory / CHECKPOINTS,
                loggers,
                [*_build_callbacks(config.callbacks), *callbacks],
            )
            fit.train_network()
            if is_global_zero:
                fit_results |= dict.fromkeys(network.tasks, fit.score_network())
    if not is_global_zero:
        return
    init = None
    if initial_model:
        init = Init(weights_sha256=initial_model.card.weights_sha256, heads_kept=kept_heads)
    results = _build_results(tasks, fit_results, config, model.card.synthetic, init)
    model.save(run_directory)
    _save_tables(fit_results, run_directory)
    log_results(loggers, config, results, _plot_test_confusions(tasks, fit_results))
    results.save(run_directory)


def build_model_card(tasks: Sequence[Task], config: TrainConfig) -> ModelCard:
    net = config.net
    networks = [
        NetworkCard(
            kind=net.kind,
            channels=config.channels,
            hidden=net.hidden,
            head_hidden=net.head_hidden,
            tasks=group,
            custom_trunk=net.custom_trunk,
        )
        for group in config.task_groups
    ]
    task_cards = {
        task.name: _build_task_card(task, config.get_dropout(task.name)) for task in tasks
    }
    return ModelCard(context=net.context, networks=networks, tasks=task_cards)


def _build_task_card(task: Task, dropout: float) -> TaskCard:
    (mean, std), utterances = task.mean_and_std, task.utterances_by_split
    return TaskCard(
        task_type=task.task_type,
        dropout=dropout,
        feature=task.frames.frontend,
        normalisation=Normalisation(mean=mean.tolist(), deviation=std.tolist()),
        corpora=build_corpus_cards(task.corpus, utterances["train"], utterances["validation"]),
    )


def _build_callbacks(specs: Mapping[str, ComponentSpec]) -> list[Callback]:
    """Return new instances, so that separate networks share no callback state."""
    callbacks = []
    for name, spec in specs.items():
        if not isinstance(callback := spec.build_instance(f"callbacks.{name}"), Callback):
            raise InputError(
                f"callbacks.{name}._target_={spec.target}: should be a lightning.pytorch.Callback"
            )
        callbacks.append(callback)
    return callbacks


def _start_run(tasks: Sequence[Task], run_directory: Path) -> None:
    if (run_directory / SPLITS_FILE).exists():  # a resumed fit logs its events again
        for path in (run_directory / TENSORBOARD_DIRECTORY).glob("events.out.tfevents.*"):
            path.unlink()
    save_splits(run_directory, {t.name: (t.corpus, t.utterances_by_split) for t in tasks})


def _save_tables(fit_results: Mapping[str, FitResult], run_directory: Path) -> None:
    curves: Curves = {}
    for task, fit_result in fit_results.items():
        curves |= fit_result.curves
        for split, scored in fit_result.scored[task].items():
            save_predictions(run_directory, task, split, scored.tables)
    save_curves(run_directory, curves)


def _plot_test_confusions(
    tasks: Sequence[Task], fit_results: Mapping[str, FitResult]
) -> dict[str, Figure]:
    figures = {}
    for task in tasks:
        statistics = fit_results[task.name].scored[task.name]["test"].statistics
        title = f"{task.name}, test split{', synthetic speech' if task.corpus.synthetic else ''}"
        if statistics.confusions is not None:
            figures[task.name] = plot_confusions(statistics.confusions, statistics.columns, title)
    return figures


def _build_results(
    tasks: Sequence[Task],
    fit_results: Mapping[str, FitResult],
    config: TrainConfig,
    is_synthetic: bool,
    init: Init | None,
) -> Results:
    task_results = {}
    for task in tasks:
        fit_result = fit_results[task.name]
        task_results[task.name] = TaskResult.from_corpus(
            task.corpus,
            task.task_type,
            protocol=task.protocol,
            metric=config.tasks[task.name].metric,
            epochs=fit_result.epochs,
            best_epoch=fit_result.best_epoch,
            validation=fit_result.scored[task.name]["validation"].scores,
            test=fit_result.scored[task.name]["test"].scores,
            utterances={split: len(data.references) for split, data in task.splits.items()},
            untrained_classes=task.task_type.untrained_classes,
        )
    return Results(
        net=config.net.name,
        shared=config.net.shared,
        feat=config.feat.name,
        dropout=config.dropout,
        seed=config.seed,
        fold=config.fold,
        synthetic=is_synthetic,
        hidden=config.net.hidden,
        init=init,
        tasks=task_results,
        machine=describe_machine(fit_results[tasks[0].name].device),
    )
