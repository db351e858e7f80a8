"""Short fits through the real `Fit`, and what their references in plain torch need."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch import Callback
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mtlspeech.training.fit import Fit
from mtlspeech.training.optimizers import flatten_gradients
from mtlspeech.training.trainer import isolate_process_state
from mtlspeech.utils.devices import CPU

STEP_COUNT = 3
ONE_EPOCH = {"trainer.max_epochs": 1, "trainer.enable_progress_bar": False}
DETERMINISTIC_DENSE = ONE_EPOCH | {"net": "sprop3", "dropout": 0}
SMALL_CONV = ONE_EPOCH | {
    "net": "conv",
    "net.channels": "[4]",
    "phoneme.chunk_ms": 160,
    "emotion.chunk_ms": 320,
}


class BatchRecorder(Callback):
    def __init__(self):
        self.steps = []
        """Each step's list of batches, by task."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.steps.append(batch)


def fit_network(config, tasks, network, *callbacks):
    """Train `network` in place, with `STEP_COUNT` steps in an epoch, and return the `Fit`."""
    with TemporaryDirectory() as directory, isolate_process_state(CPU):
        fit = Fit(network, tasks, STEP_COUNT, config, Path(directory), (), callbacks)
        fit.train_network()
    return fit


def record_gradients(config, tasks, network):
    """Fit `network`, and return each step's batches and each AdamW update's flat gradient."""
    recorder, gradients = BatchRecorder(), []

    def record_gradient(*_):
        gradients.append(flatten_gradients(list(network.parameters())))

    with register_optimizer_step_pre_hook(record_gradient):
        fit_network(config, tasks, network, recorder)
    return recorder.steps, gradients


def compute_frame_loss(network, task, step, **options):
    """Return torch's cross entropy on a step's first batch of single frames."""
    inputs, _, targets = step[task][0]
    return cross_entropy(network(inputs, task)[:, 0], targets[:, 0], **options)


def flatten_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
