from itertools import chain, repeat

import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

from mtlspeech import train_model
from mtlspeech.tasks.base import TaskType
from mtlspeech.training import fit


def plant_validation_scores(monkeypatch, phoneme, emotion):
    """Replace each epoch's monitored scores. The last value repeats."""
    scores = {
        "frame": chain(phoneme, repeat(phoneme[-1])),
        "utterance": chain(emotion, repeat(emotion[-1])),
    }
    score_outputs = TaskType.score_outputs

    def replace_score(task_type, references, outputs, is_final=True):
        scored = score_outputs(task_type, references, outputs, is_final)
        if not is_final:
            scored.scores[task_type.default_metric] = next(scores[task_type.level])
        return scored

    monkeypatch.setattr(TaskType, "score_outputs", replace_score)


class WeightRecorder(Callback):
    def __init__(self):
        self.weights = []

    def on_validation_start(self, trainer, pl_module):
        self.weights.append(pl_module.network.trunk[0].weight.clone())


def list_epochs(results):
    return [(task.epochs, task.best_epoch) for task in results.tasks.values()]


def test_training_stops_ten_epochs_after_the_best_mean_and_keeps_those_weights(
    tiny, tmp_path, monkeypatch
):
    # The tasks peak in epochs 2 and 5, and their mean in epoch 4.
    phoneme, emotion = [0.1, 0.9, 0.2, 0.7, 0.1, 0.3], [0.1, 0.1, 0.2, 0.7, 0.9, 0.3]
    plant_validation_scores(monkeypatch, phoneme, emotion)
    recorder, tested_weights, score_task = WeightRecorder(), [], fit.score_task

    def record_tested_weights(task, network, datasets):
        tested_weights.append(network.trunk[0].weight.clone())
        return score_task(task, network, datasets)

    monkeypatch.setattr(fit, "score_task", record_tested_weights)
    results = train_model(tiny | {"trainer.max_epochs": 50}, tmp_path, callbacks=[recorder])

    assert list_epochs(results) == [(14, 4)] * 2
    saved_weights = load_file(tmp_path / "model/weights.safetensors")["0.trunk.0.weight"]
    torch.testing.assert_close([saved_weights, *tested_weights], [recorder.weights[3]] * 3)
    assert not torch.allclose(saved_weights, recorder.weights[-1])


def test_separate_networks_stop_independently(tiny, tmp_path, monkeypatch):
    plant_validation_scores(monkeypatch, [0.1, 0.2, 0.3], [0.5])
    results = train_model(tiny | {"net": "sref3", "trainer.max_epochs": 50}, tmp_path)
    assert list_epochs(results) == [(13, 3), (11, 1)]


def test_null_patience_trains_to_max_epochs_and_still_selects_the_best(tiny, tmp_path, monkeypatch):
    plant_validation_scores(monkeypatch, [0.1, 0.9, 0.2], [0.5])
    results = train_model(tiny | {"patience": None, "trainer.max_epochs": 14}, tmp_path)
    assert list_epochs(results) == [(14, 2)] * 2
