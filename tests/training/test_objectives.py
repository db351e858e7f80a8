"""Built-in and custom losses, and their curves."""

import copy

import numpy as np
import pytest
import torch
from sklearn.utils import compute_class_weight
from torch.nn.functional import cross_entropy

from mtlspeech import InputError, Recognizer, train_model
from mtlspeech.features.frames import IGNORE_INDEX
from mtlspeech.training.optimizers import flatten_gradients
from tests.helpers import Interrupter, generate_noise, prepare_training, read_run_files
from tests.training.helpers import (
    DETERMINISTIC_DENSE,
    SMALL_CONV,
    STEP_COUNT,
    BatchRecorder,
    compute_frame_loss,
    fit_network,
    record_gradients,
)


class ScaledLoss(torch.nn.Module):
    """Cross entropy with a trainable logit scale."""

    def __init__(self, scale):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(float(scale)))

    def forward(self, logits, targets):
        return cross_entropy(self.scale * logits, targets)


def test_balanced_class_weights_equal_scikit_learns(tiny):
    overrides = {"tasks": "[emotion]", "emotion.class_weights": "balanced"}
    config, (task,), network = prepare_training(tiny | DETERMINISTIC_DENSE | overrides)
    reference = copy.deepcopy(network)
    (step, *_), gradients = record_gradients(config, [task], network)
    labels = [r.targets.repeat(r.frame_count) for r in task.splits["train"].references]
    weights = compute_class_weight("balanced", classes=np.arange(4), y=np.concatenate(labels))
    assert weights.max() > 1.5 * weights.min()
    options = {"weight": torch.tensor(weights).float(), "reduction": "none"}
    compute_frame_loss(reference, "emotion", step, **options).mean().backward()
    torch.testing.assert_close(gradients[0], flatten_gradients(list(reference.parameters())))


def test_training_curves_are_plain_means_over_labelled_examples(tiny):
    overrides = {"tasks": "[phoneme]", "label_smoothing": 0.2, "phoneme.class_weights": "balanced"}
    config, tasks, network = prepare_training(tiny | SMALL_CONV | overrides)
    batch_logits = []
    network.register_forward_hook(lambda _, inputs, output: batch_logits.append(output.detach()))
    curves = fit_network(config, tasks, network, recorder := BatchRecorder()).module.curves
    targets = torch.cat([step["phoneme"][0].targets for step in recorder.steps])
    is_labelled = targets != IGNORE_INDEX
    assert not is_labelled.all()
    logits, targets = torch.cat(batch_logits[:STEP_COUNT])[is_labelled], targets[is_labelled]
    assert curves["phoneme/train_loss"] == pytest.approx(cross_entropy(logits, targets).item())
    accuracy = (logits.argmax(dim=1) == targets).float().mean().item()
    assert curves["phoneme/train_frame_accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("net", [DETERMINISTIC_DENSE, SMALL_CONV], ids=["dense", "conv"])
def test_custom_cross_entropy_trains_as_the_built_in_loss(tiny, net):
    loss = {"_target_": "torch.nn.CrossEntropyLoss", "args.label_smoothing": 0.1}
    custom = {f"{task}.loss.{key}": loss[key] for task in ("phoneme", "emotion") for key in loss}
    weights = []
    for overrides in ({"label_smoothing": 0.1}, custom):
        torch.manual_seed(0)
        network = fit_network(*prepare_training(tiny | net | overrides)).module.network
        weights.append(dict(network.named_parameters()))
        # A batch norm cancels this bias, so Adam amplifies a gradient of mere rounding errors.
        weights[-1].pop("trunk.projection.bias", None)
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)


def test_loss_parameters_train_and_resume_and_the_model_needs_no_trust(tiny, tmp_path):
    config = tiny | {
        "emotion.loss._target_": f"{__name__}.ScaledLoss",
        "emotion.loss.args.scale": 2,
    }
    train_model(config, tmp_path / "expected")
    with pytest.raises(KeyboardInterrupt):
        train_model(config, tmp_path / "resumed", callbacks=[Interrupter(epoch=1)])
    (last_path,) = (tmp_path / "resumed").rglob("*-last.ckpt")
    scale = torch.load(last_path)["state_dict"]["losses.1.criterion.module.scale"]
    assert 1e-4 < abs(scale - 2) < 0.1
    train_model(config, tmp_path / "resumed")
    assert read_run_files(tmp_path / "resumed") == read_run_files(tmp_path / "expected")

    assert "ScaledLoss" not in (tmp_path / "resumed/model/model.json").read_text("utf-8")
    posteriors = Recognizer.load(tmp_path / "resumed").posteriors(
        generate_noise(0.5), 16_000, task="emotion"
    )
    np.testing.assert_allclose(posteriors.sum(axis=1), 1, rtol=1e-5)


def test_failing_loss_is_reported_with_the_shapes_of_its_arguments(tiny):
    overrides = tiny | {"emotion.loss._target_": "torch.nn.BCEWithLogitsLoss"}
    with pytest.raises(
        InputError, match=r"BCEWithLogitsLoss: failed on \[16, 4\] logits and \[16\]"
    ):
        fit_network(*prepare_training(overrides))
