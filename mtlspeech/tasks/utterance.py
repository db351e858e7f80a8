"""The base of the task types that pool a clip's frames into one output."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from mtlspeech.corpora.audio import SAMPLE_RATE, read_audio
from mtlspeech.corpora.corpus import Corpus, Seconds, Span, Utterance
from mtlspeech.features.frames import Resolution, group_by_padded_size
from mtlspeech.tasks.base import Array, Examples, RecordingLogits, Reference, TaskOptions, TaskType
from mtlspeech.tasks.predictions import Prediction

if TYPE_CHECKING:
    from torch import Tensor

MAX_PAUSE_MS = 400  # frames this close to speech are pooled
SPEECH_RANGE = 0.6  # speech lies in this upper fraction of a clip's range of energies
EXCLUDED_WEIGHT = 1e-12  # excluded frames count only in a clip that has no others
MAX_PADDED_FRAMES = 1 << 16
STEADINESS_SAMPLE_SIZE = 50
MAX_STEADY_FRACTION = 0.05


class UtteranceTaskType(TaskType):
    """An output is one `[outputs]` vector for a clip."""

    level = "utterance"
    template_section = "emotion"

    pooled: bool = False
    """Whether the head is trained on a clip's mean logits, and not on each frame's."""
    steady_speech: bool = False
    """Whether the task's recordings have a constant level, as sustained vowels do."""

    @classmethod
    def from_corpus(cls, corpus: Corpus, train: Sequence[Utterance], options: TaskOptions) -> Self:
        task_type = super().from_corpus(corpus, train, options)
        task_type.pooled = options.sampling_unit != "frame"
        return task_type

    @abstractmethod
    def build_prediction(
        self, output: Array | None, windows: Sequence[tuple[Span, Array | None]]
    ) -> Prediction:
        """Return a recording's prediction. An output is None where there is no speech."""

    def select_examples(self, logits: Tensor, mask: Tensor, targets: Tensor) -> Examples:
        if self.pooled:
            weights = mask[..., None]
            mean_logits = (logits * weights).sum(dim=1) / weights.sum(dim=1).clamp_min(1)
            return Examples(mean_logits, targets, mask.any(dim=1))
        frame_targets = targets[:, None].expand(-1, mask.shape[1], -1)
        return Examples(logits.flatten(0, 1), frame_targets.flatten(0, 1), mask.flatten())

    def fit_decoder(
        self, train: Sequence[Reference], validation: Sequence[Reference], outputs: Sequence[Array]
    ) -> None:
        """Relax speech detection if it would reject the training recordings."""
        import torch

        from mtlspeech.features.energy import SpeechBandEnergy, has_speech

        sample = train[:: max(1, len(train) // STEADINESS_SAMPLE_SIZE)]
        waveforms = (torch.from_numpy(read_audio(*r.utterance.clip)) for r in sample)
        compute_energies = SpeechBandEnergy()
        rejected_count = sum(not has_speech(compute_energies([w])[0].numpy()) for w in waveforms)
        self.steady_speech = rejected_count > MAX_STEADY_FRACTION * len(sample)

    def compute_outputs(self, logits: Sequence[Tensor], energies: Sequence[Tensor]) -> list[Tensor]:
        from torch.nn.utils.rnn import pad_sequence

        if len(logits) == 1:  # ONNX export cannot group symbolic lengths
            return [self.pool_logits(logits[0][None], energies[0][None])[0]]
        outputs: list[Tensor] = []
        for group in group_by_padded_size(list(map(len, logits)), MAX_PADDED_FRAMES):
            outputs += self.pool_logits(
                pad_sequence(list(logits[group]), batch_first=True),
                pad_sequence(list(energies[group]), batch_first=True, padding_value=-math.inf),
            ).unbind()
        return outputs

    def predict_recordings(
        self, recordings: Sequence[RecordingLogits], window: Seconds
    ) -> list[Prediction]:
        return [self._predict_recording(recording, window) for recording in recordings]

    def _predict_recording(self, recording: RecordingLogits, window: Seconds) -> Prediction:
        """Pool the windows that have speech. The last window includes the remainder."""
        import torch

        from mtlspeech.features.energy import SPEECH_RESOLUTION, has_speech

        boundaries = [float(window * n) for n in range(1, int(recording.duration // window))]
        speech_energies = _split_frames(recording.speech_energies, SPEECH_RESOLUTION, boundaries)
        indices = [
            index
            for index, energies in enumerate(speech_energies)
            if has_speech(energies.numpy(), self.steady_speech)
        ]
        output, window_outputs = None, {}
        if indices:
            all_logits = _split_frames(recording.logits, self.resolution, boundaries)
            all_energies = _split_frames(recording.energies, self.resolution, boundaries)
            logits, energies = [all_logits[i] for i in indices], [all_energies[i] for i in indices]
            output = self.compute_outputs([torch.cat(logits)], [torch.cat(energies)])[0].numpy()
            if boundaries:
                outputs = map(torch.Tensor.numpy, self.compute_outputs(logits, energies))
                window_outputs = dict(zip(indices, outputs, strict=True))
        spans = pairwise([0.0, *boundaries, recording.duration]) if boundaries else ()
        windows = [(Span(*span), window_outputs.get(index)) for index, span in enumerate(spans)]
        return self.build_prediction(output, windows)

    def pool_logits(self, logits: Tensor, energies: Tensor) -> Tensor:
        """Reduce `[clips, frames, outputs]` logits over time. Padding has an energy of -inf.

        Frames quieter than any in training are excluded, as the network is confidently wrong there.
        """
        is_audible = energies.float() > self.silence_below
        is_frame = energies > -math.inf
        if not self.pooled:  # the paper's rule
            return _average_frames(self.apply_activation(logits), is_audible, is_frame)
        is_included = is_audible & self._find_speech_frames(energies.float(), is_audible)
        return self.apply_activation(_average_frames(logits, is_included, is_frame))

    def _find_speech_frames(self, energies: Tensor, is_audible: Tensor) -> Tensor:
        """Mask the frames near speech. Corpora are trimmed, so room noise would bias the output."""
        from torch.nn.functional import max_pool1d

        radius = MAX_PAUSE_MS // self.resolution.hop_ms
        maximum = energies.amax(dim=1, keepdim=True)
        minimum = energies.where(is_audible, maximum).amin(dim=1, keepdim=True)
        local_maxima = max_pool1d(energies[:, None], 2 * radius + 1, 1, radius)[:, 0]
        return local_maxima >= maximum - SPEECH_RANGE * (maximum - minimum)


def _average_frames(values: Tensor, is_included: Tensor, is_frame: Tensor) -> Tensor:
    weights = (is_included.float().clamp_min(EXCLUDED_WEIGHT) * is_frame)[..., None]
    return (values * weights).sum(dim=1) / weights.sum(dim=1)


def _split_frames(
    frames: Tensor, resolution: Resolution, boundaries: Sequence[Seconds]
) -> Sequence[Tensor]:
    times = resolution.get_frame_centers(len(frames)) / SAMPLE_RATE
    return frames.tensor_split(np.searchsorted(times, boundaries).tolist())
