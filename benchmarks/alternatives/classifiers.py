"""scikit-learn baselines for the recipes, on the same folds and features.

One is an SVM on each utterance's mean and standard deviation of `mspec`. The other is a linear
probe for each task on the encoder layers of the `pretrained` recipe. The regularization of both is
selected on the validation split.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.alternatives.paper import get_frame_labels
from mtlspeech.corpora.corpus import Split, Utterance
from mtlspeech.features.frames import IGNORE_INDEX
from mtlspeech.tasks.data import Task


class Examples(NamedTuple):
    """A split's frames or utterances."""

    inputs: np.ndarray
    labels: Sequence[str]
    speakers: Sequence[str]


class Baseline(NamedTuple):
    overrides: Sequence[str]
    """Those of `train` that select the tasks and the feature."""
    build_candidates: Callable[[], list[Pipeline]]
    pool_frames: Callable[[np.ndarray], np.ndarray]
    """Maps an utterance's `[frames, frame_size]` to one vector."""

    def pool_utterances(
        self, utterances: Sequence[Utterance], features: Iterable[np.ndarray]
    ) -> Examples:
        inputs = np.stack([self.pool_frames(frames) for frames in features])
        return Examples(inputs, [u.label for u in utterances], [u.speaker for u in utterances])

    def build_examples(self, task: Task, split: Split) -> Examples:
        data, values = task.splits[split], task.frames.values
        utterances = task.utterances_by_split[split]
        if not task.task_type.has_frame_targets:
            spans = zip(data.starts, data.references, strict=True)
            features = (values[start : start + reference.frame_count] for start, reference in spans)
            return self.pool_utterances(utterances, features)
        frame_counts = [np.sum(reference.targets != IGNORE_INDEX) for reference in data.references]
        return Examples(
            values[data.labelled_rows].astype(np.float32),
            task.task_type.all_classes.astype(str)[get_frame_labels(task, split)],
            np.repeat([utterance.speaker for utterance in utterances], frame_counts),
        )

    def fit_classifier(self, task: Task) -> Pipeline:
        """Fit every candidate, and return the one with the highest validation score."""
        metric = accuracy_score if task.task_type.has_frame_targets else balanced_accuracy_score
        train, validation = (self.build_examples(task, split) for split in ("train", "validation"))
        return max(
            (candidate.fit(train.inputs, train.labels) for candidate in self.build_candidates()),
            key=lambda classifier: metric(validation.labels, classifier.predict(validation.inputs)),
        )


def build_svms() -> list[Pipeline]:
    return [make_pipeline(StandardScaler(), SVC(C=c, class_weight="balanced")) for c in (1, 3, 10)]


def build_linear_probes() -> list[Pipeline]:
    return [
        make_pipeline(StandardScaler(), LinearDiscriminantAnalysis("lsqr", shrinkage=shrinkage))
        for shrinkage in (0.03, 0.3)
    ]


def pool_mean(frames: np.ndarray) -> np.ndarray:
    return frames.mean(axis=0, dtype=np.float32)


def pool_mean_and_std(frames: np.ndarray) -> np.ndarray:
    return np.concatenate([pool_mean(frames), frames.std(axis=0, dtype=np.float32)])


BASELINES = {
    "SVM": Baseline(["tasks=[emotion]"], build_svms, pool_mean_and_std),
    "linear probes": Baseline(["experiment=pretrained"], build_linear_probes, pool_mean),
}
