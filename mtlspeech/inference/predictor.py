"""`Predictor`: the interface of every kind of trained model, and its multi-task implementation."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtlspeech.corpora.audio import iterate_audio_blocks
from mtlspeech.corpora.corpus import Clip, Corpus, Seconds
from mtlspeech.errors import InputError
from mtlspeech.features.energy import SPEECH_RESOLUTION, SpeechBandEnergy
from mtlspeech.features.extraction import AudioChunk, Chunker
from mtlspeech.inference.recording import Recording
from mtlspeech.models.card import CorpusCard, read_model_kind
from mtlspeech.models.model import Model
from mtlspeech.tasks.base import Array, RecordingLogits, Reference, TaskType
from mtlspeech.tasks.predictions import Recognition
from mtlspeech.utils.console import iterate_with_progress
from mtlspeech.utils.devices import move_to_cpu, reserve_device, resolve_device
from mtlspeech.utils.runtime import iterate_batches, map_items_in_threads

# By the card's `kind`. They are imported on demand, since they depend on this package.
PREDICTOR_CLASSES = {"vowels": "mtlspeech.vowels.predictor.VowelPredictor"}
BATCHES_PER_GROUP = 16


class LoadOptions(NamedTuple):
    device: torch.device
    trust_code: bool
    task: str | None
    """The only task that will be used, if the others may be skipped."""


class CorpusOutputs(NamedTuple):
    references: list[Reference]
    outputs: list[Array]
    faults: dict[Clip, str]
    """The error message of each clip that has no output."""


class Predictor(ABC):
    task_types: Mapping[str, TaskType]
    corpora: Sequence[CorpusCard]
    """Those that the model was trained or validated on."""
    recordings: NDArray[np.int64]
    """The hashes of their audio files."""
    group_seconds: Seconds = 640
    """How much audio to pass to one `predict_recordings` call."""

    @classmethod
    @abstractmethod
    def load(cls, run_directory: Path, options: LoadOptions) -> Self: ...

    @abstractmethod
    def predict_recordings(
        self, recordings: Sequence[Recording], window: Seconds, is_trimmed: bool
    ) -> list[Recognition | InputError]:
        """Return each recording's predictions, or the error from reading it."""

    @abstractmethod
    def predict_corpus(self, corpus: Corpus, task: str) -> CorpusOutputs:
        """Return the task type's output for each utterance, as the run's own test did."""

    def get_frame_model(self, task: str) -> "NetworkPredictor":
        """Return the predictor that gives `task`'s outputs frame by frame."""
        raise InputError(f"task={task}: this model has no frames; call the recognizer itself")

    @property
    def is_synthetic(self) -> bool:
        return any(corpus.synthetic for corpus in self.corpora)


def load_model(
    run: str | os.PathLike[str],
    device: str | torch.device = "auto",
    trust_code: bool = False,
    task: str | None = None,
) -> Predictor:
    """Load a run directory or a model directory of any kind."""
    run_directory = Path(os.path.expanduser(run))
    class_path = PREDICTOR_CLASSES.get(read_model_kind(run_directory))
    predictor_class: type[Predictor] = resolve_name(class_path) if class_path else NetworkPredictor
    predictor = predictor_class.load(
        run_directory, LoadOptions(resolve_device(device), trust_code, task)
    )
    if task is not None:
        check_task_name(task, predictor.task_types)
    return predictor


def check_task_name(task: str, task_types: Mapping[str, TaskType]) -> None:
    if task not in task_types:
        raise InputError(f"task={task}: no such task; the model has {', '.join(task_types)}")


@dataclass
class _ChunkOutputs:
    """One recording's network outputs, with a tensor for each chunk."""

    duration: Seconds
    logits: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    energies: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    speech_energies: list[Tensor] = field(default_factory=list)
    error: InputError | None = None
    """Damage that the file's header did not show."""

    def take_logits(self, task: str) -> RecordingLogits:
        columns = self.logits.pop(task), self.energies.pop(task), self.speech_energies
        return RecordingLogits(self.duration, *map(torch.cat, columns))


class NetworkPredictor(Predictor):
    """Runs a `Model` in batches, which a long recording fills and short ones share."""

    def __init__(self, model: Model, device: torch.device, task: str | None = None) -> None:
        self.model, self.device = model, device
        self.corpora, self.recordings = model.card.corpora, model.recordings
        self.task_types = model.card.task_types
        self.tasks = [task] if task in self.task_types else list(self.task_types)
        self.context = model.networks[0].context
        self.chunker = Chunker(
            model.build_extractor(self.tasks), self.context, SPEECH_RESOLUTION.hop, device
        )
        self.group_seconds = BATCHES_PER_GROUP * self.chunker.batch_seconds
        self.compute_speech_energies = SpeechBandEnergy().to(device)
        for network in model.networks:
            network.to(device)

    @classmethod
    def load(cls, run_directory: Path, options: LoadOptions) -> Self:
        return cls(Model.load(run_directory, options.trust_code), options.device, options.task)

    def predict_recordings(
        self, recordings: Sequence[Recording], window: Seconds, is_trimmed: bool
    ) -> list[Recognition | InputError]:
        all_outputs = self._run_networks(recordings)
        valid = [outputs for outputs in all_outputs if not outputs.error]
        predictions = {
            task: iter(
                self.task_types[task].predict_recordings(
                    [o.take_logits(task) for o in valid], window
                )
            )
            for task in self.tasks
        }
        return [
            outputs.error
            or Recognition.from_predictions(
                outputs.duration, {task: next(predictions[task]) for task in self.tasks}
            )
            for outputs in all_outputs
        ]

    def predict_corpus(self, corpus: Corpus, task: str) -> CorpusOutputs:
        task_type, result = self.task_types[task], CorpusOutputs([], [], {})
        utterances = iterate_with_progress(corpus.utterances, len(corpus.utterances), "evaluating")
        for group in iterate_batches(utterances, lambda u: u.duration, self.group_seconds):
            recordings = [Recording(u.id, u.duration, iterate_audio_blocks(*u.clip)) for u in group]
            logits, energies = [], []
            for utterance, outputs in zip(group, self._run_networks(recordings), strict=True):
                if outputs.error:
                    result.faults[utterance.clip] = str(outputs.error)
                    continue
                clip = outputs.take_logits(task)
                logits.append(clip.logits)
                energies.append(clip.energies)
                reference = task_type.build_reference(corpus, utterance, len(clip.logits))
                result.references.append(reference)
            if logits:
                result.outputs.extend(
                    map(Tensor.numpy, task_type.compute_outputs(logits, energies))
                )
        return result

    def get_frame_model(self, task: str) -> Self:
        check_task_name(task, self.task_types)
        return self

    def compute_logits(self, recording: Recording, task: str) -> Tensor:
        """Return `[frames, outputs]` on the CPU."""
        return self._map_chunks(self.model.get_network(task).compute_logits, recording, task)

    def compute_embeddings(self, recording: Recording, task: str) -> Tensor:
        """Return the trunk's `[frames, output_size]` on the CPU."""
        return self._map_chunks(self.model.get_network(task).compute_embeddings, recording, task)

    def _map_chunks(
        self,
        function: Callable[[Sequence[Tensor], str], list[Tensor]],
        recording: Recording,
        task: str,
    ) -> Tensor:
        outputs = []
        for chunk in self.chunker.iterate_chunks(recording.blocks):
            with reserve_device(self.device):
                features = self.chunker.extract_frames([chunk])[self.tasks.index(task)]
                outputs.append(function(features, task)[0].cpu())
        return torch.cat(outputs)

    def _run_networks(self, recordings: Sequence[Recording]) -> list[_ChunkOutputs]:
        all_outputs = [_ChunkOutputs(recording.duration) for recording in recordings]

        def iterate_chunks() -> Iterator[tuple[_ChunkOutputs, AudioChunk]]:
            for recording, outputs in zip(recordings, all_outputs, strict=True):
                try:
                    for chunk in self.chunker.iterate_chunks(recording.blocks):
                        yield outputs, chunk
                except InputError as error:
                    outputs.error = error

        batch_seconds = self.chunker.batch_seconds
        batches = iterate_batches(iterate_chunks(), lambda item: item[1].duration, batch_seconds)
        is_long = sum(recording.duration for recording in recordings) > 2 * batch_seconds
        for owners, batch in (map_items_in_threads if is_long else map)(self._run_batch, batches):
            for index, outputs in enumerate(owners):
                outputs.speech_energies.append(batch.speech_energies[index])
                for task in self.tasks:
                    outputs.logits[task].append(batch.logits[task][index])
                    outputs.energies[task].append(batch.energies[task][index])
        return all_outputs

    def _run_batch(
        self, items: Sequence[tuple[_ChunkOutputs, AudioChunk]]
    ) -> tuple[Sequence[_ChunkOutputs], _ChunkOutputs]:
        """Return the recording that each chunk belongs to, and the chunks' outputs on the CPU."""
        owners, chunks = zip(*items, strict=True)
        batch, compute_energy = _ChunkOutputs(0), self.model.card.frontend.compute_energy
        with reserve_device(self.device):
            for task, clips in zip(self.tasks, self.chunker.extract_frames(chunks), strict=True):
                logits = self.model.get_network(task).compute_logits(clips, task)
                energies = [compute_energy(c[self.context : len(c) - self.context]) for c in clips]
                batch.logits[task] += move_to_cpu(logits)
                batch.energies[task] += move_to_cpu(energies)
            speech_energies = self.compute_speech_energies(self.chunker.move_waveforms(chunks))
        batch.speech_energies = [
            chunk.select_frames(energies, SPEECH_RESOLUTION.hop)
            for chunk, energies in zip(chunks, move_to_cpu(speech_energies), strict=True)
        ]
        return owners, batch
