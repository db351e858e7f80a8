import pytest
import torch
from lightning.pytorch.callbacks import Timer
from safetensors.torch import load_file

from mtlspeech import InputError, train_model
from mtlspeech.runs.results import read_curves
from mtlspeech.training.cuda_graphs import CudaGraphStrategy

SCRATCH = {
    "experiment": "scratch",
    "net.channels": [4, 8],
    "phoneme.batch_size": 400,
    "emotion.batch_size": 256,
    "trainer.precision": "32-true",
    "trainer.deterministic": True,
}
RECIPES = {
    "paper": {},
    "context": {"net.context": 2, "adam_per_task": True, "learning_rate_falls": True},
    "accumulated": {"accumulate_batches": 2, "gradient_clip": 0.5, "min_epoch_batches": 40},
    "scratch": SCRATCH,
    "bfloat16": SCRATCH | {"trainer.precision": "bf16-mixed", "augment.jitter": 0.5},
}


class Gru(torch.nn.Module):
    def __init__(self, input_size):
        super().__init__()
        self.gru, self.output_size = torch.nn.GRU(input_size, 16, batch_first=True), 16

    def forward(self, features, lengths):
        return self.gru(features)[0]


class Observer(Timer):
    """Forbids waiting for the GPU in the last epoch's steps, and can interrupt that epoch.

    As a `Timer`, it does not make `cuda_graphs=auto` fall back to eager steps.
    """

    def __init__(self, should_interrupt=False):
        super().__init__()
        self.should_interrupt = should_interrupt

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.is_graphed = isinstance(trainer.strategy, CudaGraphStrategy)
        if trainer.current_epoch == 2 and self.should_interrupt:
            raise InterruptedError
        if trainer.current_epoch == 2 and batch_idx == 15 and self.is_graphed:
            torch.cuda.set_sync_debug_mode("error")
        if batch_idx == 19:
            torch.cuda.set_sync_debug_mode("default")

    def on_train_end(self, trainer, module):
        self.update_count = trainer.global_step


@pytest.fixture
def config(tiny):
    gpu_settings = {"trainer.accelerator": "cuda", "trainer.max_epochs": 3, "min_epoch_batches": 20}
    yield tiny | gpu_settings | {"learning_rate": 0.003, "cuda_graphs": "auto"}
    torch.cuda.set_sync_debug_mode("default")


def assert_weights_close(first_run, second_run, tolerance):
    first, second = (
        load_file(run / "model/weights.safetensors") for run in (first_run, second_run)
    )
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_graph_trains_as_eager_steps_do(config, recipe, tmp_path):
    eager, graphed = Observer(), Observer()
    config |= RECIPES[recipe]
    train_model(config | {"cuda_graphs": False}, tmp_path / "eager", callbacks=[eager])
    train_model(config, tmp_path / "graphed", callbacks=[graphed])
    assert (eager.is_graphed, graphed.is_graphed) == (False, True)
    assert graphed.update_count == eager.update_count
    is_constant_rate = recipe in ("paper", "accumulated")
    if recipe != "bfloat16":  # it amplifies the rounding of the learning rate
        assert_weights_close(
            tmp_path / "eager", tmp_path / "graphed", 1e-4 if is_constant_rate else 2e-3
        )
    expected, actual = (read_curves(tmp_path / name) for name in ("eager", "graphed"))
    assert actual.keys() == expected.keys()
    for name in ("phoneme/train_loss", "emotion/train_loss", "gradient_cosine/phoneme+emotion"):
        assert actual[name] == pytest.approx(expected[name], abs=0.03)


def test_a_gpu_trains_as_a_cpu_does(config, tmp_path):
    config |= {"dropout": 0, "trainer.precision": "32-true", "trainer.max_epochs": 1}
    train_model(config, tmp_path / "gpu")
    train_model(config | {"trainer.accelerator": "cpu"}, tmp_path / "cpu")
    assert_weights_close(tmp_path / "gpu", tmp_path / "cpu", 1e-3)


@pytest.mark.parametrize("recipe", ["paper", "scratch"])
def test_an_interrupted_run_resumes_exactly(config, recipe, tmp_path):
    config |= RECIPES[recipe]
    train_model(config, tmp_path / "complete")
    with pytest.raises(InterruptedError):
        train_model(config, tmp_path / "resumed", callbacks=[Observer(should_interrupt=True)])
    assert list(tmp_path.glob("resumed/checkpoints/*-last.ckpt"))
    train_model(config, tmp_path / "resumed")
    assert_weights_close(tmp_path / "complete", tmp_path / "resumed", 0)


def test_max_steps_counts_replayed_updates(config, tmp_path):
    observer = Observer()
    train_model(config | {"trainer.max_steps": 60}, tmp_path, callbacks=[observer])
    assert (observer.is_graphed, observer.update_count) == (True, 60)


@pytest.mark.parametrize(
    "overrides",
    [
        {"net._target_": f"{__name__}.Gru"},
        {"emotion.loss._target_": "torch.nn.CrossEntropyLoss"},
        {"trainer.precision": "16-mixed", "optimizer": "muon", "gradient_clip": 1},
    ],
)
def test_a_step_that_cannot_be_captured_runs_eagerly(config, overrides, tmp_path):
    observer = Observer()
    train_model(config | overrides | {"dropout": 0}, tmp_path / "auto", callbacks=[observer])
    losses = read_curves(tmp_path / "auto")["emotion/train_loss"]
    assert not observer.is_graphed
    assert losses[3] < losses[1]
    with pytest.raises(InputError, match="cuda_graphs=true: cannot capture a step with"):
        train_model(config | overrides | {"cuda_graphs": True}, tmp_path / "required")


def test_training_restores_the_gpu_settings(config, tmp_path):
    def get_settings():
        backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        precisions = [backend.fp32_precision for backend in backends]
        return precisions, torch.get_float32_matmul_precision(), torch.cuda.get_rng_state().tolist()

    expected = get_settings()
    train_model(config, tmp_path)
    assert get_settings() == expected
