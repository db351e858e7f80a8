"""One class for each frame, from timed segments such as phones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.corpora.corpus import SILENCE, Seconds, Segment, Utterance
from mtlspeech.features.frames import IGNORE_INDEX, Indices, label_frames
from mtlspeech.scoring.metrics import Metric, Statistics, Sums, divide_or_zero
from mtlspeech.scoring.viterbi import (
    MAX_DURATION_FRAMES,
    PER_CONVENTION,
    DecoderWeights,
    PhoneCounts,
    ViterbiDecoder,
    compute_error_rate,
    find_run_starts,
    merge_repeats,
    tune_decoder,
)
from mtlspeech.tasks.base import (
    MAIN_TABLE,
    Array,
    Examples,
    RecordingLogits,
    Reference,
    RowCounter,
    Tables,
)
from mtlspeech.tasks.classification import ACCURACY, MACRO_F1, ClassificationType, compute_accuracy
from mtlspeech.tasks.predictions import Segments

if TYPE_CHECKING:
    from torch import Tensor

TRANSCRIPTS_TABLE = "transcripts"
REFERENCE_PHONES, PHONE_ERRORS = 3, 4  # further sums, which are not by class and lie in column 0


def compute_phone_error_rate(sums: Sums) -> NDArray[np.float64]:
    totals = sums.sum(axis=-1)
    return divide_or_zero(totals[..., PHONE_ERRORS], totals[..., REFERENCE_PHONES])


class FrameClassification(ClassificationType):
    """An output is `[frames, classes]` posteriors, which Viterbi decodes into segments."""

    level = "frame"
    default_metric = "accuracy"
    template_section = "phoneme"
    has_frame_targets = True
    required_hop_ms = 10
    convention = PER_CONVENTION
    normalize_label = str  # X-SAMPA distinguishes `s` from `S`
    label_unit = "segments "

    decoder: DecoderWeights | None = None
    _viterbi: ViterbiDecoder | None = None

    def encode_targets(self, utterance: Utterance, frame_count: int) -> Array:
        centers = self.resolution.get_frame_centers(frame_count)
        return label_frames(utterance.segments, centers, self.class_indices)

    def select_examples(self, logits: Tensor, mask: Tensor, targets: Tensor) -> Examples:
        targets = targets.flatten()
        return self.build_examples(logits.flatten(0, 1), targets, targets != IGNORE_INDEX)

    def fit_decoder(
        self, train: Sequence[Reference], validation: Sequence[Reference], outputs: Sequence[Array]
    ) -> None:
        labels = [reference.targets[reference.targets != IGNORE_INDEX] for reference in train]
        lengths = np.array(list(map(len, labels)))
        counts = PhoneCounts.from_labels(np.concatenate(labels), lengths, len(self.classes))
        self._viterbi = tune_decoder(counts, outputs, self._get_transcripts(validation))
        self.decoder = self._viterbi.weights

    def get_tensors(self) -> dict[str, Array]:
        assert self._viterbi is not None
        return self._viterbi.counts._asdict()

    def load_tensors(self, tensors: Mapping[str, Array]) -> None:
        counts = PhoneCounts(*(tensors[name] for name in PhoneCounts._fields))
        expected_shape = len(self.classes), MAX_DURATION_FRAMES
        if self.decoder is None or counts.durations.shape != expected_shape:
            raise ValueError(f"decoder={self.decoder} with durations of {counts.durations.shape}")
        self._viterbi = ViterbiDecoder(counts, self.decoder)

    def compute_outputs(self, logits: Sequence[Tensor], energies: Sequence[Tensor]) -> list[Tensor]:
        return list(map(self.apply_activation, logits))

    def predict_recordings(
        self, recordings: Sequence[RecordingLogits], window: Seconds
    ) -> list[Segments]:
        assert self._viterbi is not None
        outputs = self.compute_outputs(
            [recording.logits for recording in recordings],
            [recording.energies for recording in recordings],
        )
        paths = self._viterbi.decode([posteriors.numpy() for posteriors in outputs])
        return [
            self._build_segments(path, recording.duration)
            for path, recording in zip(paths, recordings, strict=True)
        ]

    def tabulate_outputs(self, references: Sequence[Reference], outputs: Sequence[Array]) -> Tables:
        """Return a row for each labelled frame and, once there is a decoder, each utterance."""
        ids = np.array([reference.id for reference in references], dtype=object)
        speakers = np.array([reference.speaker for reference in references], dtype=object)
        frame_counts = [reference.frame_count for reference in references]
        targets = np.concatenate([reference.targets for reference in references])
        best_classes = [posteriors.argmax(axis=1) for posteriors in outputs]
        rows = np.flatnonzero(targets != IGNORE_INDEX)
        utterance_indices = np.repeat(np.arange(len(references)), frame_counts)[rows]
        tables: Tables = {
            MAIN_TABLE: {
                "utterance": ids[utterance_indices],
                "speaker": speakers[utterance_indices],
                "label": self.all_classes[targets[rows]],
                "predicted": self.all_classes[np.concatenate(best_classes)[rows]],
                "frame": rows - np.cumsum([0, *frame_counts])[utterance_indices],
            }
        }
        if self._viterbi:
            decoded_paths = self._viterbi.decode(outputs)
            tables[TRANSCRIPTS_TABLE] = {
                "utterance": ids,
                "speaker": speakers,
                "reference": self._format_transcripts(self._get_transcripts(references)),
                "decoded": self._format_transcripts(map(merge_repeats, decoded_paths)),
                "merged": self._format_transcripts(map(merge_repeats, best_classes)),
            }
        return tables

    @classmethod
    def compute_statistics(cls, count_rows: RowCounter) -> Statistics:
        statistics = super().compute_statistics(count_rows)
        transcripts = count_rows(TRANSCRIPTS_TABLE, "speaker", "reference", "decoded")
        speakers = sorted({*statistics.speakers, *(speaker for speaker, _, _ in transcripts)})
        sums = np.zeros((len(speakers), PHONE_ERRORS + 1, len(statistics.columns)))
        sums[np.searchsorted(speakers, statistics.speakers), :REFERENCE_PHONES] = statistics.sums
        speaker_sums = dict(zip(speakers, sums[..., 0], strict=True))
        for (speaker, reference, decoded), count in transcripts.items():
            errors = Levenshtein.distance(reference.split(), decoded.split())
            speaker_sums[speaker][REFERENCE_PHONES] += count * len(reference.split())
            speaker_sums[speaker][PHONE_ERRORS] += count * errors
        return replace(statistics, speakers=speakers, sums=sums)

    @classmethod
    def get_metrics(cls, columns: Sequence[str] = ()) -> dict[str, Metric]:
        is_speech = [name != SILENCE for name in columns]
        return {
            "accuracy": ACCURACY,
            "accuracy_without_silence": Metric(
                lambda sums: compute_accuracy(sums[..., is_speech]), "no sil"
            ),
            "macro_f1": MACRO_F1,
            "per": Metric(compute_phone_error_rate, "PER", False, (0, np.inf), scope="results"),
        }

    def compute_diagnostics(
        self, references: Sequence[Reference], outputs: Sequence[Array]
    ) -> dict[str, float]:
        merged = [merge_repeats(posteriors.argmax(axis=1)) for posteriors in outputs]
        error_rate = compute_error_rate(self._get_transcripts(references), merged)
        return {"per_without_decoding": error_rate}

    def _build_segments(self, path: Indices, duration: Seconds) -> Segments:
        """Merge a path's frames. A boundary lies midway between two frames' centers."""
        starts = find_run_starts(path)
        centers = self.resolution.get_frame_centers(len(path))[starts[1:]]
        boundaries = ((centers - self.resolution.hop / 2) / SAMPLE_RATE).tolist()
        intervals = zip(pairwise([0.0, *boundaries, duration]), path[starts].tolist(), strict=True)
        return Segments(Segment(*times, self.classes[index]) for times, index in intervals)

    def _get_transcripts(self, references: Sequence[Reference]) -> list[list[int]]:
        """Return class indices from the segments, since a phone can be shorter than a frame."""
        return [
            [self.class_indices[s.label] for s in r.utterance.segments if s.label is not None]
            for r in references
        ]

    def _format_transcripts(self, transcripts: Iterable[list[int]]) -> list[str]:
        tokens = ["_".join(name.split()) for name in self.all_classes]
        return [" ".join(tokens[index] for index in transcript) for transcript in transcripts]
