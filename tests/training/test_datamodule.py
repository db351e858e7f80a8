"""The order of training items, the length of an epoch, and evaluation batches."""

import math

import numpy as np
import pytest
import torch

from mtlspeech.training.datamodule import NO_SHARDING, ShuffledStream
from mtlspeech.training.fit import count_epoch_steps
from mtlspeech.training.validation import EvaluationDataset
from mtlspeech.utils.devices import CPU
from tests.helpers import prepare_training

SHARDS = [slice(rank, None, 2) for rank in range(2)]


def draw_epoch(stream, epoch):
    stream.set_epoch(epoch)
    return [selection.indices.tolist() for selection in stream]


@pytest.mark.parametrize("item_count", [10, 100, 1000])
def test_stream_is_a_sequence_of_permutations_across_epochs(item_count):
    stream = ShuffledStream(item_count, batch_size=16, batch_count=5, seed=[0], device=CPU)
    batches = [batch for epoch in range(25) for batch in draw_epoch(stream, epoch)]
    assert [len(batch) for batch in batches] == [16] * 125
    passes = np.reshape(batches, (-1, item_count))
    assert (np.sort(passes, axis=1) == np.arange(item_count)).all()
    assert passes[0].tolist() != passes[1].tolist()
    resumed = ShuffledStream(item_count, batch_size=16, batch_count=5, seed=[0], device=CPU)
    assert draw_epoch(resumed, 24) == batches[-5:]


def test_shards_partition_each_batch_and_have_different_seeds():
    complete, first, second = (
        list(ShuffledStream(100, 16, 5, [0], CPU, shard)) for shard in (NO_SHARDING, *SHARDS)
    )
    for batch, *shards in zip(complete, first, second, strict=True):
        assert torch.equal(torch.stack([s.indices for s in shards], dim=1).flatten(), batch.indices)
    assert len({tuple(selection.seed) for selection in first + second}) == 10


def test_epoch_is_a_pass_over_the_smallest_task_or_min_epoch_batches(tiny):
    config, tasks, _ = prepare_training(tiny | {"emotion.batch_size": 2})
    phoneme_frames, emotion_frames = (len(task.splits["train"].labelled_rows) for task in tasks)
    assert phoneme_frames / 64 < emotion_frames / 2
    assert count_epoch_steps(tasks, config) == math.ceil(phoneme_frames / 64)
    config = config.model_copy(update={"min_epoch_batches": 500})
    assert count_epoch_steps(tasks, config) == 500
    assert count_epoch_steps(tasks, config.model_copy(update={"accumulate_batches": 3})) == 167


def list_evaluation_batches(task, shard):
    features = torch.from_numpy(task.frames.values)
    dataset = EvaluationDataset(task, "test", features, context=0, batch_frames=50, shard=shard)
    return [dataset[index] for index in range(len(dataset))]


def test_evaluation_has_every_frame_once_in_complete_utterances(tiny):
    for task in prepare_training(tiny)[1]:
        split, batches = task.splits["test"], list_evaluation_batches(task, NO_SHARDING)
        expected_ids = [reference.id for reference in split.references]
        assert len(batches) > 2
        assert [reference.id for b in batches for reference in b.references] == expected_ids
        expected = [
            task.frames.values[start : start + reference.frame_count]
            for start, reference in zip(split.starts, split.references, strict=True)
        ]
        assert np.array_equal(torch.cat([b.features for b in batches]), np.concatenate(expected))

        shards = [list_evaluation_batches(task, shard) for shard in SHARDS]
        assert [len(shard) for shard in shards] == [len(batches)] * 2  # or DDP would deadlock
        ids = [reference.id for shard in shards for b in shard for reference in b.references]
        assert sorted(ids) == sorted(expected_ids)
