"""One vowel job: select a design, train it, test it, and write the run directory."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from mtlspeech.corpora.audio import hash_audio_files
from mtlspeech.corpora.corpus import Split, Utterance
from mtlspeech.errors import InputError
from mtlspeech.models.card import build_corpus_cards
from mtlspeech.reporting.figures import get_text_style, render_png
from mtlspeech.runs.predictions import save_predictions, save_splits
from mtlspeech.runs.results import VOWEL_TASK, Results, Scores, TaskResult, describe_machine
from mtlspeech.tasks.base import MAIN_TABLE, Reference, ScoredOutputs, TaskType
from mtlspeech.tasks.utterance_classification import fit_temperature
from mtlspeech.utils.csv_files import save_rows
from mtlspeech.utils.devices import CPU
from mtlspeech.utils.storage import open_atomic
from mtlspeech.vowels.config import VowelConfig
from mtlspeech.vowels.features import FORMANT_PITCH_EXPONENT, Tokens
from mtlspeech.vowels.model import Design, LabeledTokens, train_network
from mtlspeech.vowels.predictor import VowelCard, VowelClassification, VowelPredictor
from mtlspeech.vowels.splits import VowelDataset, get_group

# Hyperparameter search

SEARCH_PITCHES_HZ = (120, 210, 280)  # typical of a man, a woman and a child
MAX_SEARCH_TOKENS_PER_CLASS = 50
MAX_CANDIDATE_COUNT = 20
_DESIGN_ADAPTER: TypeAdapter[Design] = TypeAdapter(Design)


class SearchSpace:
    """The designs that the `model` config allows. Construction validates every candidate value."""

    def __init__(self, model_config: Mapping[str, Any]) -> None:
        self.candidates = {
            key: values
            for key, values in model_config.items()
            if isinstance(values, list) and key != "revoice_at"  # its single value is a list
        }
        for key, values in self.candidates.items():
            if not 0 < len(values) <= MAX_CANDIDATE_COUNT:
                raise InputError(
                    f"model.{key}={values}: should list 1 to {MAX_CANDIDATE_COUNT} values"
                )
        middle_values = {key: values[len(values) // 2] for key, values in self.candidates.items()}
        self.initial_design = _parse_design({**model_config, **middle_values})
        for key in self.candidates:
            self.list_neighbors(self.initial_design, key)

    def list_neighbors(self, design: Design, key: str) -> list[Design]:
        """Return a copy of `design` for each candidate value of `key`."""
        return [_parse_design(design.model_dump() | {key: value}) for value in self.candidates[key]]


def _parse_design(values: Mapping[str, Any]) -> Design:
    try:
        return _DESIGN_ADAPTER.validate_python(values)
    except ValidationError as error:
        # pydantic puts the discriminator into each key, as in `model.psnn.block`.
        message = str(InputError.from_validation(error, "model."))
        raise InputError(message.replace(f"model.{values.get('name')}.", "model.")) from error


def select_design(
    search_space: SearchSpace, data: LabeledTokens, class_count: int, seed: int
) -> Design:
    """Return the most accurate design that coordinate ascent finds on a sample of `data`.

    Each token is converted to each of `SEARCH_PITCHES_HZ`, and scored with its speaker held out.
    """
    if not search_space.candidates:
        return search_space.initial_design
    sample = data.select_rows(_sample_rows(data, seed))
    converted = [_convert_speakers(sample, pitch) for pitch in SEARCH_PITCHES_HZ]

    @cache
    def count_correct(design: Design) -> int:
        network = train_network(design, sample, class_count, seed)
        outputs = (network(tokens, held_out_speakers=sample.speakers) for tokens in converted)
        return sum(int((output.logits.argmax(dim=1) == sample.labels).sum()) for output in outputs)

    best, previous = search_space.initial_design, None
    while best != previous:
        previous = best
        for key in search_space.candidates:
            best = max([best, *search_space.list_neighbors(best, key)], key=count_correct)
    return best


def _sample_rows(data: LabeledTokens, seed: int) -> Tensor:
    """Return random row indices that cover as many speakers of each class as possible."""
    shuffled = torch.randperm(len(data.labels), generator=torch.Generator().manual_seed(seed))
    sampled_rows = []
    for label in data.labels.unique():
        rows = shuffled[data.labels[shuffled] == label]
        speakers, order = data.speakers[rows].sort(stable=True)
        rank_in_speaker = torch.empty_like(rows)
        rank_in_speaker[order] = torch.arange(len(rows)) - torch.searchsorted(speakers, speakers)
        round_robin = rank_in_speaker.argsort(stable=True)
        sampled_rows.append(rows[round_robin[:MAX_SEARCH_TOKENS_PER_CLASS]])
    return torch.cat(sampled_rows)


def _convert_speakers(data: LabeledTokens, pitch_hz: float) -> Tokens:
    """Move each speaker's geometric mean pitch to `pitch_hz`, and scale the formants to match."""
    token_pitch = data.tokens.median_pitch
    mean_log_pitch = token_pitch.new_zeros(int(data.speakers.max()) + 1)
    mean_log_pitch.scatter_reduce_(0, data.speakers, token_pitch.log(), "mean", include_self=False)
    ratio = pitch_hz / mean_log_pitch.exp()[data.speakers]
    return data.tokens.convert_voice(token_pitch * ratio, ratio**FORMANT_PITCH_EXPONENT)


# Training and testing

POSITIONS_FILE, CONFUSIONS_FILE = "positions.png", "confusions.csv"
MAX_PLOTTED_GROUPS = 24
POSITION_PROTOCOLS = {"token": "token by token", "speaker": "one position for each speaker"}


class TokenPredictions(NamedTuple):
    """The predictions for one split, or for one speaker group in it."""

    references: Sequence[Reference]
    probabilities: NDArray[np.float32]
    """`[tokens, classes]`."""
    positions: NDArray[np.int64]
    """`[tokens]`."""

    def split_by_group(self) -> dict[str, "TokenPredictions"]:
        groups = np.array([get_group(reference.utterance) for reference in self.references])
        return {
            str(group): self._select_rows(np.flatnonzero(groups == group).tolist())
            for group in np.unique(groups)
        }

    def score_outputs(self, task_type: TaskType) -> ScoredOutputs:
        return task_type.score_outputs(self.references, list(self.probabilities))

    def _select_rows(self, rows: list[int]) -> "TokenPredictions":
        references = [self.references[row] for row in rows]
        return TokenPredictions(references, self.probabilities[rows], self.positions[rows])


PredictionsBySplit = Mapping[Split, TokenPredictions]


def train_and_test(
    dataset: VowelDataset, search_space: SearchSpace, config: VowelConfig, run_directory: Path
) -> None:
    """Write a complete run. Its validation split is the training data, leave-one-speaker-out."""
    train, test, class_count = dataset.train, dataset.test, len(dataset.classes)
    design = select_design(search_space, train, class_count, config.seed)
    network = train_network(design, train, class_count, config.seed)
    validation_scores = network.compute_scores(train.tokens, held_out_speakers=train.speakers)
    uncalibrated = network.select_positions(validation_scores).logits.double().softmax(dim=1)
    temperature = fit_temperature(uncalibrated.numpy(), train.labels.numpy())
    task_type = VowelClassification(classes=dataset.classes)

    def predict_tokens(
        utterances: Sequence[Utterance], data: LabeledTokens, position_scores: Tensor
    ) -> TokenPredictions:
        speakers = data.speakers if config.position == "speaker" else None
        output = network.select_positions(position_scores, speakers)
        references = [task_type.build_reference(dataset.corpus, u, 1) for u in utterances]
        probabilities = output.compute_probabilities(temperature).numpy()
        return TokenPredictions(references, probabilities, output.positions.numpy())

    predictions: PredictionsBySplit = {
        "validation": predict_tokens(dataset.split.train, train, validation_scores),
        "test": predict_tokens(dataset.split.test, test, network.compute_scores(test.tokens)),
    }
    card = VowelCard(
        design=design,
        classes=dataset.classes,
        temperature=temperature,
        corpora=build_corpus_cards(dataset.corpus, dataset.split.train, validation=()),
    )
    audio_hashes = hash_audio_files(utterance.audio for utterance in dataset.split.train)
    VowelPredictor(card, network, audio_hashes).save(run_directory)
    _save_tables(run_directory, dataset, task_type, predictions)
    _save_position_plot(run_directory, card, predictions)
    _build_results(dataset, config, design, task_type, predictions).save(run_directory)


def _save_tables(
    run_directory: Path, dataset: VowelDataset, task_type: TaskType, predictions: PredictionsBySplit
) -> None:
    save_splits(run_directory, {VOWEL_TASK: (dataset.corpus, dataset.split.utterances_by_split)})
    confusion_rows = []
    for split, tokens in predictions.items():
        columns = tokens.score_outputs(task_type).tables[MAIN_TABLE]
        table = {name: columns[name] for name in ("utterance", "speaker", "label", "predicted")}
        table["group"] = [get_group(reference.utterance) for reference in tokens.references]
        table["position"] = tokens.positions
        save_predictions(run_directory, VOWEL_TASK, split, {MAIN_TABLE: table | columns})
        counts = Counter(zip(table["group"], table["label"], table["predicted"], strict=True))
        confusion_rows += [
            (split, group, label, *(counts[group, label, other] for other in dataset.classes))
            for group, label in product(sorted(set(table["group"])), dataset.classes)
        ]
    header = ("split", "group", "label", *(f"as_{name}" for name in dataset.classes))
    save_rows(run_directory / CONFUSIONS_FILE, header, confusion_rows)


def _save_position_plot(
    run_directory: Path, card: VowelCard, predictions: PredictionsBySplit
) -> None:
    split_names = {"validation": "training", "test": "test"}
    positions = {
        f"{group}, {split_names[split]}": group_predictions.positions
        for split, split_predictions in predictions.items()
        for group, group_predictions in split_predictions.split_by_group().items()
    }
    title = f"Block positions selected by {card.design.name}"
    if card.synthetic:
        title += ", on synthetic vowels"
    figure = _plot_positions(positions, card.design.position_frequencies.tolist(), title)
    with open_atomic(run_directory / POSITIONS_FILE) as file:
        file.write(render_png(figure))


def _plot_positions(
    positions_by_group: Mapping[str, NDArray[np.int64]], frequencies: Sequence[float], title: str
) -> Figure:
    """Return a histogram of each group's positions. `frequencies` labels the positions, in Hz."""
    groups = sorted(positions_by_group, key=lambda group: positions_by_group[group].mean())
    if (stride := math.ceil(len(groups) / MAX_PLOTTED_GROUPS)) > 1:
        groups, title = groups[::stride], f"{title} (one group in {stride})"
    position_count = len(frequencies)
    figure = Figure((7.5, 1.4 + 0.7 * len(groups)), dpi=110, layout="constrained")
    subplots = figure.subplots(len(groups), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, group in zip(subplots, groups, strict=True):
        counts = np.bincount(positions_by_group[group], minlength=position_count)
        color = "C0" if group.endswith("test") else "0.6"
        axes.bar(range(position_count), 100 * counts / counts.sum(), color=color)
        axes.set_ylabel(group, rotation=0, ha="right", va="center", **get_text_style())
        axes.spines[["top", "right"]].set_visible(False)
    subplots[0].yaxis.set_major_formatter("{x:.0f}%")
    subplots[0].set_title(title, **get_text_style())
    ticks = range(0, position_count, 1 + position_count // 10)
    subplots[-1].set_xticks(ticks, [f"{tick}\n{frequencies[tick]:.0f}" for tick in ticks])
    subplots[-1].set_xlabel("position, and the block's lowest band in Hz")
    return figure


def _compute_scores(predictions: TokenPredictions, task_type: TaskType) -> Scores:
    accuracy_by_group = {
        group: group_predictions.score_outputs(task_type).scores["accuracy"]
        for group, group_predictions in predictions.split_by_group().items()
    }
    return {**predictions.score_outputs(task_type).scores, "by_group": accuracy_by_group}


def _build_results(
    dataset: VowelDataset,
    config: VowelConfig,
    design: Design,
    task_type: TaskType,
    predictions: PredictionsBySplit,
) -> Results:
    corpus = dataset.corpus
    task_result = TaskResult.from_corpus(
        corpus,
        task_type,
        protocol=f"{dataset.protocol}; {POSITION_PROTOCOLS[config.position]}",
        metric=task_type.default_metric,
        epochs=design.rounds,
        best_epoch=design.rounds,
        validation=_compute_scores(predictions["validation"], task_type),
        test=_compute_scores(predictions["test"], task_type),
        utterances={"train": len(dataset.split.train), "test": len(dataset.split.test)},
        untrained_classes=(),
        design=design.model_dump(mode="json") | {"position": config.position},
    )
    return Results(
        net=design.name,
        shared=False,
        feat=design.feature_name,
        dropout=0,
        seed=config.seed,
        fold=config.fold,
        synthetic=corpus.synthetic,
        hidden=[],
        init=None,
        tasks={VOWEL_TASK: task_result},
        machine=describe_machine(CPU),
    )
