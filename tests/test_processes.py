"""DDP and Hydra's launchers, with real processes on this machine."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from mtlspeech import Recognizer
from mtlspeech.cli.signals import Stopped, raise_on_signals
from mtlspeech.runs.results import read_curves
from tests.helpers import (
    format_overrides,
    read_json,
    read_rows,
    read_run_files,
    run_train,
    train_successfully,
)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
LONG_RUN = {"trainer.max_epochs": 12, "min_epoch_batches": 40, "patience": 99}


def start_process(command):
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def start_sweep(directory, overrides):
    arguments = format_overrides(overrides | {"hydra.sweep.dir": directory})
    return start_process([sys.executable, "-m", "mtlspeech.train", "-m", *arguments])


def wait_for_checkpoint(job, directory):
    while not list(directory.rglob("*-last.ckpt")):
        assert job.poll() is None, job.communicate()
        time.sleep(0.02)


@pytest.fixture(scope="module")
def reference_sweep(tiny, tmp_path_factory):
    """An uninterrupted sweep of two seeds, on one thread."""
    directory, thread_count = tmp_path_factory.mktemp("reference"), torch.get_num_threads()
    torch.set_num_threads(1)
    assert run_train(directory, tiny | LONG_RUN | {"seed": "0,1"}, "-m").status == 0
    torch.set_num_threads(thread_count)
    return directory


@pytest.mark.parametrize(
    "variant",
    [{}, {"schedule": "sum", "accumulate_batches": 2, "gradient_clip": 1}],
    ids=["alternate", "sum"],
)
def test_ddp_gives_the_weights_and_curves_of_one_process(tiny, tiny_iemocap, tmp_path, variant):
    overrides = tiny | variant | {"net": "sprop3", "dropout": 0, "min_epoch_batches": 5}
    train_successfully(tmp_path / "one", overrides)
    results = train_successfully(tmp_path / "two", overrides | {"trainer.devices": 2})
    one, two = (load_file(tmp_path / run / "model/weights.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(two["0.trunk.0.weight"], one["0.trunk.0.weight"], rtol=0, atol=1e-4)
    assert not torch.equal(two["0.trunk.0.weight"], one["0.trunk.0.weight"])
    curves, expected_curves = read_curves(tmp_path / "two"), read_curves(tmp_path / "one")
    assert curves.keys() == expected_curves.keys()
    for name, points in expected_curves.items():  # validation is sharded
        assert curves[name] == pytest.approx(points, abs=1e-3), name

    rows = read_rows(tmp_path / "two/predictions/emotion.csv")
    recognizer = Recognizer.load(tmp_path / "two")
    assert len(rows) == results["tasks"]["emotion"]["utterances"]["test"]
    for row in rows:
        label = recognizer(next(tiny_iemocap.rglob(f"{row['utterance']}.wav"))).labels["emotion"]
        assert label.probabilities["sad"] == pytest.approx(float(row["p_sad"]), abs=1e-4)
    assert "epoch 2:" in (tmp_path / "two/train.log").read_text("utf-8")


def test_torchrun_processes_write_one_run(tiny, tmp_path):
    overrides = tiny | {"net": "sref3", "trainer.devices": 2, "hydra.run.dir": tmp_path}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        *torchrun,
        "--nproc-per-node=2",
        "-m",
        "mtlspeech.train",
        *format_overrides(overrides),
    ]
    out, err = (job := start_process([sys.executable, *command])).communicate()
    assert job.returncode == 0, err
    assert out.count("Test scores") == 1
    assert read_json(tmp_path / "results.json")["tasks"].keys() == {"phoneme", "emotion"}


@pytest.mark.parametrize(
    ("signal_number", "launcher"), [(signal.SIGINT, "basic"), (signal.SIGTERM, "joblib")]
)
def test_signal_prints_the_command_that_resumes_the_sweep(
    tiny, reference_sweep, tmp_path, signal_number, launcher
):
    if launcher == "joblib":
        pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    directory = tmp_path / "it's a sweep"
    job = start_sweep(directory, tiny | LONG_RUN | {"seed": "0,1", "hydra/launcher": launcher})
    wait_for_checkpoint(job, directory)
    job.send_signal(signal_number)
    _, err = job.communicate()  # blocks while any worker process is alive
    assert (job.returncode, "Traceback" in err) == (128 + signal_number, False)
    assert not list(directory.rglob("results.json"))

    command = err.partition("To continue:\n")[2].splitlines()[0]
    out, err = (job := start_process(shlex.split(command))).communicate()
    assert (job.returncode, "(resuming)" in out) == (0, True), err
    assert read_run_files(directory) == read_run_files(reference_sweep)


def test_signal_during_a_finalizer_still_raises():
    class SignalingFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def finalize_and_sleep():
        SignalingFinalizer()
        time.sleep(30)

    with pytest.raises(Stopped), raise_on_signals():
        finalize_and_sleep()


@pytest.mark.skipif(not shutil.which("pkill"), reason="needs pkill")
def test_submitit_resumes_a_requeued_job_and_reports_a_failed_one(tiny, reference_sweep, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    grid = {"seed": "0,-1", "hydra/launcher": "submitit_local"}
    job = start_sweep(tmp_path, tiny | LONG_RUN | grid)
    wait_for_checkpoint(job, tmp_path)
    (run,) = (path.parents[1] for path in tmp_path.rglob("*-last.ckpt"))
    for controller in (tmp_path / ".submitit").iterdir():  # named by their process ids
        subprocess.run(["pkill", "-USR2", "-P", controller.name], check=False)
    out, err = job.communicate()
    assert (job.returncode, "1 of 2 jobs failed" in err) == (1, True), err
    assert "seed=-1: should be greater" in out
    assert any("(resuming)" in log.read_text("utf-8") for log in tmp_path.rglob("*_log.out"))
    assert read_run_files(run) == read_run_files(reference_sweep / run.name)
