from pathlib import Path

import numpy as np
import pytest
import torch

from mtlspeech.corpora.corpus import Utterance
from mtlspeech.features.frames import IGNORE_INDEX
from mtlspeech.tasks.base import Reference
from mtlspeech.tasks.frame_classification import FrameClassification
from mtlspeech.tasks.utterance_classification import UtteranceClassification
from tests.helpers import EMOTION_FRAMES, PHONE_FRAMES


def build_utterance_type(classes, **fields):
    return UtteranceClassification(resolution=EMOTION_FRAMES, classes=list(classes), **fields)


def build_reference(targets, label=None):
    utterance = Utterance("corpus", "id", Path(), "speaker", label)
    return Reference(utterance, "id", "speaker", len(targets), np.array(targets))


def test_utterance_prediction_is_the_largest_sum_of_softmax_outputs():
    first = [[0.45, 0.2, 0.35]] * 3 + [[1e-4, 1 - 2e-4, 1e-4], [0.3, 1e-9, 0.7], [0.05, 0.85, 0.1]]
    logits = [torch.tensor(first).log(), torch.tensor([[0.1, 0.2, 0.7]]).log()]
    # A majority of the frames would select class 0, and a sum of logits class 2.
    assert logits[0].argmax(dim=1).mode().values == 0
    assert logits[0].sum(dim=0).argmax() == 2

    outputs = build_utterance_type("abc").compute_outputs(logits, [torch.ones(6), torch.ones(1)])
    assert [output.argmax() for output in outputs] == [1, 2]
    torch.testing.assert_close(outputs[0], torch.tensor(first).mean(dim=0))


def test_silent_frames_are_pooled_only_if_a_clip_has_no_others():
    logits = torch.tensor([[0.6, 0.4], [0.01, 0.99], [0.3, 0.7]]).log().split([2, 1])
    energies = torch.tensor([1.0, -1, -1]).split([2, 1])
    outputs = build_utterance_type("ab").compute_outputs(logits, energies)
    torch.testing.assert_close(torch.stack(outputs), torch.tensor([[0.6, 0.4], [0.3, 0.7]]))


@pytest.mark.parametrize("pause_frames", [10, 200])
def test_pooled_head_includes_only_400_ms_of_a_pause(pause_frames):
    pause = [1.0] * pause_frames
    energies = torch.tensor([-5.0] * 3 + pause + [9.0] * 30 + pause)
    logits = torch.stack([energies > 5, energies < 5], dim=1).float()
    (output,) = build_utterance_type("ab", pooled=True).compute_outputs([logits], [energies])
    torch.testing.assert_close(output, torch.tensor([30 / 50, 20 / 50]).softmax(dim=0))


def test_unweighted_accuracy_is_the_mean_recall_of_the_classes_that_occur():
    references = [build_reference(["abc".index(label)], label) for label in "aaaab"]
    scored = build_utterance_type("abc").score_outputs(references, np.eye(3)[[0, 2, 2, 1, 1]])
    assert scored.scores == pytest.approx(
        {"accuracy": 2 / 5, "unweighted_accuracy": (1 / 4 + 1) / 2}
    )


def test_silent_frames_count_in_one_accuracy_and_unlabelled_frames_in_neither():
    task_type = FrameClassification(resolution=PHONE_FRAMES, classes=["aa", "sil", "z"])
    references = [build_reference([1, 1, 1, 0, 2, IGNORE_INDEX])]
    scored = task_type.score_outputs(references, [np.eye(3)[[1, 1, 1, 1, 2, 0]]], is_final=False)
    assert scored.scores == pytest.approx({"accuracy": 4 / 5, "accuracy_without_silence": 1 / 2})
