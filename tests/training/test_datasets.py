"""The training batches of each sampling unit."""

import numpy as np
import pytest
import torch

from mtlspeech import Recognizer, train_model
from mtlspeech.config import AugmentConfig
from mtlspeech.features.extraction import pad_context
from mtlspeech.features.frames import IGNORE_INDEX
from mtlspeech.models.trunks.base import get_trunk_class
from mtlspeech.runs.results import read_curves
from mtlspeech.training.datasets import (
    BatchSpec,
    ChunkDataset,
    FrameDataset,
    Selection,
    UtteranceDataset,
)
from tests.helpers import prepare_training, read_rows


@pytest.fixture(scope="module")
def tasks(tiny):
    return prepare_training(tiny)[1]


@pytest.fixture(params=[0, 1], ids=["phoneme", "emotion"])
def task(request, tasks):
    return tasks[request.param]


def build_complete_batch(dataset_class, task, context=0, **augment):
    """Return all items in one batch. A frame's only feature is its row index."""
    features = torch.arange(len(task.frames.values))[:, None]
    spec = BatchSpec(len(features), 12, context, AugmentConfig(**augment))
    dataset = dataset_class(task, features, spec)
    return dataset[Selection(torch.arange(dataset.item_count), seed=[0])]


def list_training_rows(task):
    """Return each training utterance's feature rows."""
    train = task.splits["train"]
    pairs = zip(train.starts, train.references, strict=True)
    return [start + np.arange(reference.frame_count) for start, reference in pairs]


def check_targets(task, batch):
    """Check that each valid frame has its row's target, and that padding has none."""
    targets_by_row = np.full(len(task.frames.values), IGNORE_INDEX)
    references = task.splits["train"].references
    for rows, reference in zip(list_training_rows(task), references, strict=True):
        targets_by_row[rows] = reference.targets
    expected = torch.from_numpy(targets_by_row)[batch.inputs[..., 0]]
    if task.task_type.has_frame_targets:
        expected = expected.where(batch.mask, IGNORE_INDEX)
    assert torch.equal(batch.targets.expand_as(expected), expected)


def test_frame_context_repeats_the_edges_of_its_utterance(tasks):
    _, task = tasks
    batch = build_complete_batch(FrameDataset, task, context=2)
    padded = [np.pad(rows, 2, "edge") for rows in list_training_rows(task)]
    expected = [rows[index : index + 5] for rows in padded for index in range(len(rows) - 4)]
    np.testing.assert_array_equal(batch.inputs[..., 0], expected)
    check_targets(task, batch._replace(inputs=batch.inputs[:, 2:3]))


@pytest.mark.parametrize("speed", [0, 0.3])
def test_chunk_stays_in_its_utterance_and_keeps_its_targets(task, speed):
    batch = build_complete_batch(ChunkDataset, task, speed=speed)
    rows, centers = batch.inputs[..., 0].numpy(), task.splits["train"].labelled_rows
    utterances = np.searchsorted(task.frames.offsets, rows, "right")
    assert (utterances == np.searchsorted(task.frames.offsets, centers, "right")[:, None]).all()
    check_targets(task, batch)
    assert (batch.mask & (batch.targets != IGNORE_INDEX)).any(dim=1).all()
    assert (np.diff(rows).max() > 1) == bool(speed)


@pytest.mark.parametrize("context", [0, 2])
def test_utterances_are_complete_and_padded_at_the_end(task, context):
    batch = build_complete_batch(UtteranceDataset, task, context=context)
    expected = list_training_rows(task)
    lengths = torch.tensor(list(map(len, expected)))
    assert lengths.min() < lengths.max()
    assert torch.equal(batch.mask, torch.arange(lengths.max()) < lengths[:, None])
    for inputs, rows in zip(batch.inputs, expected, strict=True):
        clip = pad_context(torch.from_numpy(rows)[:, None], context)  # as in prediction
        assert torch.equal(inputs[: len(clip)], clip)
    check_targets(task, batch._replace(inputs=batch.inputs[:, context:][:, : lengths.max()]))


def test_augmented_utterances_keep_their_targets_and_padding_at_the_end(task):
    original = build_complete_batch(UtteranceDataset, task)
    resampled = build_complete_batch(UtteranceDataset, task, speed=0.3)
    log_speeds = (original.mask.sum(dim=1) / resampled.mask.sum(dim=1)).log()
    assert 0.15 < log_speeds.abs().max() < 0.4  # up to 0.3, and the rounding of short lengths
    for inputs, mask, rows in zip(*resampled[:2], list_training_rows(task), strict=True):
        first_row, last_row = inputs[mask][[0, -1], 0].tolist()
        assert (first_row, last_row) in {(rows[0], rows[-1]), (rows[0], rows[-2])}
    assert (resampled.mask.int().diff(dim=1) <= 0).all()
    check_targets(task, resampled)

    reordered = build_complete_batch(UtteranceDataset, task, reorder=0.5)
    assert torch.equal(reordered.mask, original.mask)
    rows, original_rows = (batch.inputs[batch.mask][:, 0] for batch in (reordered, original))
    assert torch.equal(rows.sort().values, original_rows)
    assert torch.equal(rows, original_rows) != task.task_type.has_frame_targets
    check_targets(task, reordered)


class LengthRecorder(torch.nn.Linear):
    """A custom trunk that records the lengths that it receives."""

    def __init__(self, input_size):
        super().__init__(input_size, 4)
        self.output_size, self.lengths = 4, []

    def forward(self, features, lengths):
        self.lengths += lengths.tolist()
        return super().forward(features)


def test_long_utterances_are_cut_as_in_prediction(tiny, monkeypatch):
    monkeypatch.setattr("mtlspeech.models.network.CHUNK_SECONDS", 0.16)
    overrides = {key: value for key, value in tiny.items() if key != "net.hidden"}
    _, tasks, network = prepare_training(overrides | {"net._target_": f"{__name__}.LengthRecorder"})
    for task in tasks:
        batch, utterances = build_complete_batch(UtteranceDataset, task), list_training_rows(task)
        assert len(batch.mask) > len(utterances)
        np.testing.assert_array_equal(batch.inputs[batch.mask][:, 0], np.concatenate(utterances))
        check_targets(task, batch)
        network.trunk.module.lengths = []
        clips = [torch.from_numpy(task.frames.values[rows]) for rows in utterances]
        network.eval().compute_logits(clips, task.name)
        assert batch.mask.sum(dim=1).tolist() == network.trunk.module.lengths


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("dense", {"net": "sprop3", "net.context": 2}),
        ("conv", {"net": "conv", "net.channels": [4], "augment.warp": 0.05}),
    ],
)
def test_built_in_trunks_train_on_utterances(
    tiny, tiny_iemocap, tmp_path, monkeypatch, kind, overrides
):
    monkeypatch.setattr(get_trunk_class(kind), "sampling_units", ("utterance",))
    training = {"dropout": 0, "learning_rate": 0.01, "min_epoch_batches": 15}
    batches = {"phoneme.batch_size": 200, "emotion.batch_size": 100}
    augment = {"augment.speed": 0.1, "augment.reorder": 0.3}
    train_model(tiny | overrides | training | batches | augment, tmp_path)
    for task in ("phoneme", "emotion"):
        losses = read_curves(tmp_path)[f"{task}/train_loss"]
        assert losses[2] < 0.9 * losses[1]
    row = read_rows(tmp_path / "predictions/emotion.csv")[0]
    recognition = Recognizer.load(tmp_path)(next(tiny_iemocap.rglob(f"{row['utterance']}.wav")))
    probability = recognition.labels["emotion"].probabilities["sad"]
    assert probability == pytest.approx(float(row["p_sad"]), abs=1e-4)
