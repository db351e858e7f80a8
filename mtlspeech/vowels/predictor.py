"""The trained vowel model: saving, loading and prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from mtlspeech.corpora.audio import SAMPLE_RATE, Samples
from mtlspeech.corpora.corpus import Corpus, Seconds, Segment, Span
from mtlspeech.errors import InputError
from mtlspeech.features.frames import Resolution
from mtlspeech.inference.predictor import CorpusOutputs, LoadOptions, Predictor
from mtlspeech.inference.recording import Recording
from mtlspeech.models.card import CorpusCard, StoredCard, read_card
from mtlspeech.models.model import RECORDINGS, open_tensors, save_model
from mtlspeech.runs.results import VOWEL_TASK
from mtlspeech.tasks.predictions import Label, Recognition, Row, format_probabilities
from mtlspeech.tasks.utterance_classification import UtteranceClassification
from mtlspeech.vowels import features
from mtlspeech.vowels.model import Design, PatternBlockNetwork

MIN_LISTED_PROBABILITY = 0.01


class VowelCard(StoredCard):
    """The `model.json` of a vowel model."""

    kind: Literal["vowels"] = "vowels"
    design: Design
    classes: tuple[str, ...] = Field(min_length=2)
    temperature: PositiveFloat
    corpora: list[CorpusCard]

    @property
    def synthetic(self) -> bool:
        return any(corpus.synthetic for corpus in self.corpora)


@dataclass(frozen=True)
class Vowel(Label):
    """A vowel model's prediction. If no voiced vowel is detected, no field is set."""

    position: int | None = None
    """Of the block that fitted best, from 0 for the lowest."""
    start: Seconds | None = None
    end: Seconds | None = None

    def to_text(self) -> str:
        if self.label is None:
            return "(no voiced vowel)"
        likely = {
            name: value
            for name, value in self.probabilities.items()
            if value >= MIN_LISTED_PROBABILITY or name == self.label
        }
        times = f"{self.start:.3f} to {self.end:.3f} s"
        return f"{format_probabilities(likely)}  (position {self.position}, {times})"

    def to_rows(self, duration: Seconds) -> list[Row]:
        details = {"kind": "vowel", "start": self.start, "end": self.end, "position": self.position}
        return [super().to_rows(duration)[0] | details]

    def to_tiers(self, task: str, duration: Seconds) -> dict[str, Sequence[Segment]]:
        if self.start is None or self.end is None:
            return super().to_tiers(task, duration)
        intervals = list(pairwise([0, self.start, self.end, duration]))
        return {
            tier: [
                Segment(start, end, label)
                for (start, end), label in zip(intervals, (None, text, None), strict=True)
                if start < end
            ]
            for tier, text in ((task, self.label), ("position", str(self.position)))
        }


class VowelClassification(UtteranceClassification):
    """The metrics and tables of a vowel model, whose network has no frames."""

    default_metric = "accuracy"

    resolution: Resolution = Resolution(window_ms=1, hop_ms=1)

    @property
    def csv_columns(self) -> list[str]:
        return [*super().csv_columns, "position"]


class VowelPredictor(Predictor):
    """It runs on the CPU, whichever device is requested."""

    def __init__(
        self, card: VowelCard, network: PatternBlockNetwork, recordings: NDArray[np.int64]
    ) -> None:
        self.card, self.network = card, network
        self.corpora, self.recordings = card.corpora, recordings
        self.task_types = {VOWEL_TASK: VowelClassification(classes=card.classes)}

    @classmethod
    def load(cls, run_directory: Path, options: LoadOptions) -> Self:
        card = read_card(run_directory, VowelCard)
        with open_tensors(run_directory, card) as tensors:
            matcher = card.design.load_matcher(tensors, len(card.classes))
            network = PatternBlockNetwork(card.design, matcher)
            _check_shapes(network, len(card.classes))
            return cls(card, network, tensors[RECORDINGS].numpy())

    def save(self, run_directory: Path) -> None:
        tensors = self.network.matcher.state_dict()
        tensors[RECORDINGS] = torch.from_numpy(self.recordings)
        save_model(run_directory, self.card, tensors)

    def predict_recordings(
        self, recordings: Sequence[Recording], window: Seconds, is_trimmed: bool
    ) -> list[Recognition | InputError]:
        """Return the vowel of each recording, or its error, in order.

        With `is_trimmed`, each recording is taken to be one vowel, and detection is skipped.
        """
        results: list[Recognition | InputError] = []
        pending: list[tuple[Recognition, Span]] = []
        waveforms: list[Samples] = []
        for recording in recordings:
            try:
                features.check_max_duration(recording.name, recording.duration)
                samples = np.concatenate(list(recording.blocks))
            except InputError as error:
                results.append(error)
                continue
            recognition = Recognition(recording.duration, {VOWEL_TASK: Vowel(None, {})}, {})
            results.append(recognition)
            if span := _find_span(samples, recording.duration, is_trimmed):
                pending.append((recognition, span))
                waveforms.append(features.slice_samples(samples, span))

        predictions = self._predict_waveforms(waveforms)
        for (recognition, span), (probabilities, position) in zip(
            pending, predictions, strict=True
        ):
            recognition.labels[VOWEL_TASK] = Vowel(
                label=max(probabilities, key=probabilities.__getitem__),
                probabilities=probabilities,
                position=position,
                start=span.start,
                end=min(span.end, recognition.duration),
            )
        return results

    def predict_corpus(self, corpus: Corpus, task: str) -> CorpusOutputs:
        batches, faults = features.load_token_batches(corpus.utterances, "evaluating")
        utterances = corpus.drop_faulty_clips(faults).utterances
        references = [self.task_types[task].build_reference(corpus, u, 1) for u in utterances]
        outputs = [
            probabilities
            for tokens in batches
            for probabilities in self.network(tokens)
            .compute_probabilities(self.card.temperature)
            .numpy()
        ]
        return CorpusOutputs(references, outputs, faults)

    def _predict_waveforms(
        self, waveforms: Sequence[Samples]
    ) -> Iterator[tuple[dict[str, float], int]]:
        """Yield the class probabilities and the position of each trimmed waveform."""
        for output in map(self.network, features.iterate_token_batches(waveforms)):
            rows = output.compute_probabilities(self.card.temperature).tolist()
            for row, position in zip(rows, output.positions.tolist(), strict=True):
                yield dict(zip(self.card.classes, row, strict=True)), position


def _find_span(samples: Samples, duration: Seconds, is_trimmed: bool) -> Span | None:
    if not is_trimmed:
        return features.find_vowel(samples)
    if features.is_too_short(duration) or not features.is_audible(samples):
        return None
    return Span(0.0, duration)


def _check_shapes(network: PatternBlockNetwork, class_count: int) -> None:
    """Run a dummy token, so that tensors that do not match the card raise during loading."""
    tokens = features.extract_tokens([np.hanning(SAMPLE_RATE // 10).astype(np.float32)])
    if (output_size := network(tokens).logits.shape[1]) != class_count:
        raise ValueError(f"the tensors have {output_size} classes, but the card has {class_count}")
