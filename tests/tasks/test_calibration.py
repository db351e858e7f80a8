import numpy as np
import pytest
import torch

from mtlspeech.tasks.base import Reference
from mtlspeech.tasks.utterance_classification import UtteranceClassification, fit_temperature
from tests.helpers import EMOTION_FRAMES


def calibrate_probabilities(probabilities, labels):
    """Return the fitted task type, and its outputs for clips of one frame."""
    task_type = UtteranceClassification(
        resolution=EMOTION_FRAMES,
        classes=list("abcd")[: probabilities.shape[1]],
        temperature=fit_temperature(probabilities.numpy(), labels.numpy()),
    )
    logits = probabilities.log()[:, None]
    return task_type, task_type.pool_logits(logits, torch.ones(len(labels), 1))


@pytest.mark.parametrize("temperature", [0.25, 1, 3])
def test_planted_temperature_is_recovered_and_keeps_predictions(temperature):
    torch.manual_seed(0)
    logits = 1.5 * torch.randn(5000, 4)
    labels = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    task_type, outputs = calibrate_probabilities((logits * temperature).softmax(dim=1), labels)
    assert task_type.temperature == pytest.approx(temperature, rel=0.05)
    assert torch.equal(outputs.argmax(dim=1), logits.argmax(dim=1))
    references = [Reference(None, "", "", 1, np.array([label])) for label in labels.tolist()]
    assert task_type.compute_diagnostics(references, outputs.numpy())["calibration_error"] < 0.03


def test_few_correct_predictions_do_not_give_certainty():
    probabilities = torch.tensor([[0.6, 0.4], [0.4, 0.6]])
    _, outputs = calibrate_probabilities(probabilities, torch.tensor([0, 1]))
    assert 0.6 < outputs.max() < 0.9
