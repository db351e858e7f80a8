"""`Recognizer`: the Python interface for prediction."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

import numpy as np
from numpy.typing import NDArray

from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.corpora.corpus import Seconds
from mtlspeech.errors import InputError
from mtlspeech.inference.predictor import Predictor, load_model
from mtlspeech.inference.recording import Audio, Recording, open_recording
from mtlspeech.tasks.predictions import DEFAULT_WINDOW, Recognition
from mtlspeech.utils.runtime import iterate_batches

MIN_WINDOW: Seconds = 1


class Recognizer:
    """Runs a trained model on audio. Bad input raises `InputError`.

    `audio` is a path, a file's bytes, a binary file, `{"array": ..., "sampling_rate": ...}`, or an
    array with its `rate` in Hz.
    """

    def __init__(
        self, predictor: Predictor, window: Seconds = DEFAULT_WINDOW, whole: bool = False
    ) -> None:
        if not window >= MIN_WINDOW:
            raise InputError(f"window={window}: should be at least {MIN_WINDOW} second")
        self.predictor, self.window, self.is_trimmed = predictor, window, whole

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str],
        window: Seconds = DEFAULT_WINDOW,
        whole: bool = False,
        *,
        device: str = "auto",
        trust_code: bool = False,
    ) -> "Recognizer":
        """Load a run directory, or its `model` directory.

        Args:
            window: The length in seconds of the windows that get a label of their own.
            whole: For a vowel model: take each recording to be one vowel, without detecting it.
            device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
            trust_code: Allow importing the class of a custom trunk, which the model names.
        """
        return cls(load_model(run, device, trust_code), window, whole)

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        """By task, in the order of the posteriors' columns."""
        return {task: type_.output_names for task, type_ in self.predictor.task_types.items()}

    def __call__(self, audio: Audio, rate: float | None = None) -> Recognition:
        """Return every task's prediction."""
        (result,) = self._predict_group([open_recording(audio, rate)])
        if isinstance(result, InputError):
            raise result
        return result

    def each(self, paths: Iterable[Audio]) -> Iterator[Recognition | InputError]:
        """Yield the predictions or the error of each item, in order. Short ones share batches."""

        def open_item(audio: Audio) -> Recording | InputError:
            try:
                return open_recording(audio)
            except InputError as error:
                return error

        def get_duration(item: Recording | InputError) -> Seconds:
            return item.duration if isinstance(item, Recording) else 0

        is_single_item = isinstance(paths, str | bytes | os.PathLike | Mapping)
        items = map(open_item, [cast(Audio, paths)] if is_single_item else paths)
        for group in iterate_batches(items, get_duration, self.predictor.group_seconds):
            results = iter(self._predict_group([r for r in group if isinstance(r, Recording)]))
            yield from (next(results) if isinstance(item, Recording) else item for item in group)

    def posteriors(
        self, audio: Audio, rate: float | None = None, *, task: str
    ) -> NDArray[np.float32]:
        """Return each frame's outputs, `[frames, classes]`: for classes, their probabilities."""
        model = self.predictor.get_frame_model(task)
        logits = model.compute_logits(open_recording(audio, rate), task)
        return model.task_types[task].apply_activation(logits).numpy()

    def embeddings(
        self, audio: Audio, rate: float | None = None, *, task: str
    ) -> NDArray[np.float32]:
        """Return the trunk's last layer on each of the task's frames, `[frames, units]`."""
        model = self.predictor.get_frame_model(task)
        return model.compute_embeddings(open_recording(audio, rate), task).numpy()

    def frame_times(self, frames: int, *, task: str) -> NDArray[np.float64]:
        """Return the center of each of the first `frames` frames, in seconds."""
        model = self.predictor.get_frame_model(task)
        return model.task_types[task].resolution.get_frame_centers(frames) / SAMPLE_RATE

    def _predict_group(self, recordings: list[Recording]) -> list[Recognition | InputError]:
        return self.predictor.predict_recordings(recordings, self.window, self.is_trimmed)
