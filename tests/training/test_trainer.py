"""Trainer settings, and the process state that a fit must restore."""

import logging
import os
import random
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from mtlspeech import InputError, train_model
from mtlspeech.runs.results import read_curves
from tests.helpers import Interrupter, run_train


def test_cuda_graphs_on_a_cpu_is_an_error(tiny, tmp_path):
    result = run_train(tmp_path, tiny | {"cuda_graphs": True})
    assert result.status == 1
    assert "error: cuda_graphs=true: cannot capture a step with the device cpu" in result.err


def test_sanity_check_changes_no_result(tiny, tmp_path):
    config = tiny | {"weight_averaging": 0.5}
    expected = train_model(config, tmp_path / "expected")
    results = train_model(config | {"trainer.num_sanity_val_steps": 1}, tmp_path / "checked")
    assert results == expected
    assert read_curves(tmp_path / "checked") == read_curves(tmp_path / "expected")


def get_process_state():
    loggers = map(logging.getLogger, ("", "mtlspeech", "lightning.pytorch", "lightning.fabric"))
    return {
        "torch_rng": torch.get_rng_state().tolist(),
        "numpy_rng": np.random.get_state()[1].tolist(),
        "python_rng": random.getstate(),
        "determinism": torch.get_deterministic_debug_mode(),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "matmul_precision": torch.backends.cuda.matmul.fp32_precision,
        "autograd": (torch.is_grad_enabled(), torch.is_anomaly_enabled()),
        "thread_count": torch.get_num_threads(),
        "signal_handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "logger_levels": [logger.level for logger in loggers],
        "environment": dict(os.environ),
    }


@pytest.mark.parametrize("error", [None, InputError, KeyboardInterrupt])
def test_train_model_restores_the_process_state(tiny, tiny_run, tmp_path, monkeypatch, error):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    config = tiny | {"init": tiny_run, "trainer.deterministic": True}
    if error is InputError:
        config["learning_rate"] = 1e30
    callbacks = [Interrupter(epoch=1)] if error is KeyboardInterrupt else []
    expected = get_process_state()
    with pytest.raises(error) if error else nullcontext():
        train_model(config, tmp_path, callbacks=callbacks)
    assert get_process_state() == expected
