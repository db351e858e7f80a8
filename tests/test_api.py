"""`mtlspeech.train_model`."""

import gc
import logging
import os
import random
import re
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import numpy as np
import pytest
import soundfile
import torch
import yaml
from hydra.core.global_hydra import GlobalHydra
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf

from mtlspeech import InputError, Recognizer, TrainConfig, evaluate_model, train_model
from mtlspeech.cli.compose import read_config
from mtlspeech.cli.mapping import build_job
from tests.helpers import (
    compose_config,
    generate_noise,
    read_rows,
    read_run_files,
    run_command,
    run_train,
    train_successfully,
    write_audio,
    write_text,
)

ROOTS = {"phoneme.root": "a", "emotion.root": "b"}


class EpochRecorder(Callback):
    def __init__(self, interrupt_epoch=None):
        self.epochs, self.interrupt_epoch = [], interrupt_epoch

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == self.interrupt_epoch:
            raise KeyboardInterrupt
        self.epochs.append(trainer.current_epoch)


def generate_tone(frequency, seed):
    return 0.3 * np.sin(2 * np.pi * frequency * np.arange(4800) / 16_000) + generate_noise(
        0.3, seed
    )


def generate_rows():
    """Return rows of five speakers, whose label is the pitch of a tone."""
    return [
        {
            "audio": {"array": generate_tone(hertz, (speaker, hertz)), "sampling_rate": 16_000},
            "speaker": f"s{speaker}",
            "label": label,
        }
        for speaker in range(5)
        for label, hertz in (("low", 300), ("high", 3000))
    ]


def resolve_config(config, data=None):
    job = build_job(config, Path(), list(data or {}))
    return read_config(job.config, job.overrides, data)[0]


def test_run_equals_the_commands_and_each_skips_the_others(tiny, tmp_path):
    expected = train_successfully(tmp_path / "command", tiny | {"net": "sref4"})
    config = tiny | {"net": "sref4", "net.hidden": (24, 16, 16)}
    results = train_model(config, str(tmp_path / "python"))
    assert results.model_dump(mode="json") == expected
    assert read_run_files(tmp_path / "python") == read_run_files(tmp_path / "command")
    assert "already finished" in run_train(tmp_path / "python", tiny | {"net": "sref4"}).out
    assert train_model(config, tmp_path / "command", callbacks=[recorder := EpochRecorder()])
    assert recorder.epochs == []
    assert run_command("report", tmp_path / "python").status == 0
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train_model(config | {"seed": 1}, tmp_path / "python")


def test_interrupted_call_resumes_with_loggers_and_callbacks(tiny, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train_model(tiny, tmp_path / "run", callbacks=[EpochRecorder(interrupt_epoch=1)])
    assert signal.getsignal(signal.SIGINT) is handler
    recorder, logger = EpochRecorder(), CSVLogger(tmp_path / "logs")
    results = train_model(tiny, tmp_path / "run", loggers=[logger], callbacks=[recorder])
    assert recorder.epochs == [1]
    rows = read_rows(Path(logger.log_dir) / "metrics.csv")
    assert [row["step"] for row in rows if row["emotion/train_loss"]] == ["1", "2"]
    assert float(rows[-1]["test/emotion_accuracy"]) == results.tasks["emotion"].test["accuracy"]


def test_dotted_keys_nested_keys_and_a_train_config_are_equivalent():
    arguments = {"experiment": "fast", "emotion": "cremad", "emotion.labels": "{angry:mad}"}
    expected = compose_config(ROOTS | arguments | {"net.hidden": "[8,4]", "patience": "null"})
    dotted = (
        ROOTS | arguments | {"emotion.labels": {"angry": "mad"}, "net.hidden": np.array([8, 4])}
    )
    nested = {
        "experiment": "fast",
        "net": {"hidden": [8, 4]},
        "phoneme": {"root": Path("a")},
        "emotion": {"corpus": "cremad", "root": "b", "labels": {"angry": "mad"}},
        "patience": None,
    }
    for config in (dotted | {"patience": None}, nested, OmegaConf.create(nested), expected):
        assert resolve_config(config) == expected


def test_train_config_without_tasks_gets_the_default_tasks():
    config = TrainConfig(dropout=0.1, net={"name": "conv", "kind": "conv", "hidden": [4]})
    resolved = resolve_config(config, {"pitch": generate_rows()})
    assert (list(resolved.tasks), resolved.dropout, resolved.net) == (["pitch"], 0.1, config.net)
    assert resolve_config(TrainConfig()) == compose_config({}) == resolve_config(compose_config({}))


def test_rows_define_a_task_that_trains_and_predicts(tmp_path):
    config = {"feat": {"bands": 4, "delta_frames": 0}, "net.hidden": [16], "learning_rate": 0.02}
    config["trainer.max_epochs"] = 2
    results = train_model(config, tmp_path, data={"pitch": generate_rows()})
    assert (list(results.tasks), results.synthetic) == (["pitch"], False)
    assert results.tasks["pitch"].test["accuracy"] == 1
    recognition = Recognizer.load(tmp_path)(generate_tone(3000, seed=99), 16_000)
    assert recognition.labels["pitch"].label == "high"
    assert train_model(config, tmp_path, data={"pitch": iter(generate_rows())}) == results
    with pytest.raises(InputError, match="the audio or labels of pitch have changed"):
        train_model(config, tmp_path, data={"pitch": generate_rows()[1:]})


def test_rows_replace_a_corpus_with_its_root_and_default_classes(tiny, tmp_path):
    rows = [
        {"path": write_audio(tmp_path / f"{index}.wav", row.pop("audio")["array"]), **row}
        for index, row in enumerate(generate_rows())
    ]
    results = train_model(tiny, tmp_path / "run", data={"emotion": rows})
    assert [task.corpus for task in results.tasks.values()] == ["timit", "rows"]
    assert sum(results.tasks["emotion"].utterances.values()) == 10


@pytest.mark.parametrize(
    ("config", "name", "expected"),
    [
        ({}, "emotion", ["emotion"]),
        ({"phoneme.root": "a"}, "emotion", ["phoneme", "emotion"]),
        ({"emotion": "emodb", "emotion.root": "b"}, "pitch", ["emotion", "pitch"]),
        ({"tasks": ["pitch", "phoneme"]}, "pitch", ["pitch", "phoneme"]),
    ],
)
def test_default_tasks_are_those_with_data_or_a_configured_corpus(
    config, name, expected, monkeypatch
):
    monkeypatch.setenv("TIMIT_ROOT", "from-the-environment")
    assert list(resolve_config(config, {name: generate_rows()}).tasks) == expected


@pytest.mark.parametrize(
    ("config", "data_task", "message"),
    [
        ({"droput": 0.1}, None, "droput: no such setting"),
        ({"net": {"width": 3}}, None, "net.width: no such setting"),
        ({"net": "sprop5"}, None, "net=sprop5: should be one of conv, sprop3"),
        ({"experiment": "table2"}, None, "experiment=table2: is a sweep"),
        ({"dropout": print}, None, "should be a number, string, path"),
        ({"dropout": "${missing}"}, None, "dropout: Interpolation key 'missing' not found"),
        ({"hydra.run.dir": "a"}, None, "hydra: no such setting"),
        ("conf.yaml", None, "should be a mapping of keys, or a TrainConfig"),
        ({"emotion.spilt": "random"}, "emotion", "spilt: no such setting"),
        ({"net._target_": "Gru"}, None, "net._target_=Gru: should be MODULE.CLASS"),
        ({}, "seed", "data['seed']: not a valid task name"),
        ({"tasks": ["emotion"]}, "pitch", "data['pitch']: not in tasks"),
        ({"tasks": ["phoneme", "pitch"]}, "pitch", "phoneme.root: not given"),
    ],
)
def test_bad_input_raises_input_error_and_writes_nothing(config, data_task, message, tmp_path):
    data = {data_task: generate_rows()} if data_task else None
    with pytest.raises(InputError, match=re.escape(message)):
        train_model(config, tmp_path / "run", data=data)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [{}]}, "data: has type list; expected {TASK: rows}"),
        ({"loggers": ["csv"]}, "loggers='csv': expected an instance of"),
        ({"callbacks": Callback}, "expected an instance of lightning.pytorch.Callback"),
    ],
)
def test_an_argument_of_another_type_raises_input_error(arguments, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        train_model({}, tmp_path, **arguments)


def test_a_config_file_with_a_syntax_error_is_named(tmp_path):
    path = write_text(tmp_path / "experiment/mine.yaml", "# @package _global_\nnet:\n\tshared: 1\n")
    with pytest.raises(InputError, match=re.escape(f"{path}, line 3")):
        train_model({"experiment": "mine", "hydra.searchpath": [tmp_path]}, tmp_path / "run")


@pytest.mark.parametrize("has_equal_ids", [True, False])
def test_arrays_do_not_hide_the_speakers_of_a_corpus_on_disk(tiny_run, tiny_iemocap, has_equal_ids):
    rows = []
    for row in read_rows(tiny_run / "splits.csv"):
        if row["task"] == "emotion":
            samples, rate = soundfile.read(next(tiny_iemocap.rglob(f"{row['utterance']}.wav")))
            # Either the ids or the samples identify a speaker, and never both.
            audio = {"array": 0.9 * samples if has_equal_ids else samples, "sampling_rate": rate}
            speaker = row["speaker"] if has_equal_ids else f"x{row['speaker']}"
            rows.append({"audio": audio, "speaker": speaker, "label": row["label"]})
    result = evaluate_model(tiny_run, "emotion", rows)
    assert result.utterances["test"] == len(read_rows(tiny_run / "predictions/emotion.csv"))


def test_rows_and_a_corpus_on_disk_keep_equal_ids_in_one_split(tiny, tmp_path):
    speakers = [f"Ses0{session}{sex}" for session in range(1, 6) for sex in "FM"][1:]
    rows = [
        {
            "audio": {"array": generate_noise(0.3, (index, label)), "sampling_rate": 16_000},
            "speaker": speaker,
            "label": label,
        }
        for index, speaker in enumerate(speakers)
        for label in (0, 1)
    ]
    train_model(tiny | {"tasks": ["emotion", "pitch"]}, tmp_path, data={"pitch": rows})
    pairs = {(row["speaker"], row["split"]) for row in read_rows(tmp_path / "splits.csv")}
    assert len(pairs) == 10


def test_a_callback_starts_afresh_for_each_separate_network(tiny, tmp_path):
    stopping = EarlyStopping("validation_score", mode="max", patience=2, min_delta=5)
    config = tiny | {"net.shared": False, "trainer.max_epochs": 5}
    results = train_model(config, tmp_path, callbacks=stopping)
    assert [task.epochs for task in results.tasks.values()] == [3, 3]


class NoisyTrunk(torch.nn.Linear):
    def __init__(self, input_size):
        super().__init__(input_size, 4)
        self.output_size = np.int64(4)

    def forward(self, features, lengths):
        return super().forward(features) + self.training * (random.random() + np.random.rand())


def test_the_seed_covers_pythons_and_numpys_generators(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "NoisyTrunk", NoisyTrunk, raising=False)
    config = {key: value for key, value in tiny.items() if key != "net.hidden"}
    for seed, name in enumerate("ab"):
        random.seed(seed)
        np.random.seed(seed)
        train_model(config | {"net._target_": "__main__.NoisyTrunk"}, tmp_path / name)
    assert read_run_files(tmp_path / "a") == read_run_files(tmp_path / "b")


def test_several_devices_need_a_main_guard(tiny, tmp_path, monkeypatch):
    script = write_text(tmp_path / "script.py", "import mtlspeech")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    with pytest.raises(InputError, match=r"script\.py: with 2 devices, call train_model under"):
        train_model(tiny | {"trainer.devices": 2}, tmp_path / "run")


def test_ineffective_setting_raises_a_python_warning(tiny, tmp_path):
    with pytest.warns(UserWarning, match=r"net.channels=\[4\]: has no effect") as records:
        train_model(tiny | {"net.channels": [4]}, tmp_path)
    assert records[0].filename == __file__


def test_search_path_finds_a_custom_experiment(tmp_path):
    config = {"experiment": "mine", "hydra.searchpath": [tmp_path]}
    for seed in (3, 4):
        write_text(tmp_path / "experiment/mine.yaml", f"# @package _global_\nseed: {seed}\n")
        assert resolve_config(config).seed == seed


def get_global_state():
    loggers = map(logging.getLogger, ("", "mtlspeech", "lightning.pytorch", "lightning.fabric"))
    return {
        "hydra": GlobalHydra.instance().hydra,
        "path": list(sys.path),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "argv": list(sys.argv),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": [(logger.level, list(logger.handlers)) for logger in loggers],
        "warnings": list(warnings.filters),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "threads": set(threading.enumerate()),
    }


def test_calls_in_a_hydra_application_and_a_thread_leave_global_state_unchanged(tiny, tmp_path):
    first = train_model(tiny, tmp_path / "first")  # imports may change what a call must not
    write_text(tmp_path / "conf/train.yaml", "seed: 5\nstamp: ${now:}\n")
    with hydra.initialize_config_dir(str(tmp_path / "conf"), version_base="1.2"):
        OmegaConf.register_new_resolver("now", lambda: "custom", replace=True)
        state = get_global_state()
        train_model(tiny | {"seed": 1, "net": "wsref4", "feat": "mfcc"}, tmp_path / "other")
        assert get_global_state() == state
        assert OmegaConf.create({"stamp": "${now:}"}).stamp == "custom"
        assert hydra.compose("train").seed == 5
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(train_model, tiny, tmp_path / "second").result() == first
    assert read_run_files(tmp_path / "second") == read_run_files(tmp_path / "first")
    assert yaml.safe_load((tmp_path / "second/config.yaml").read_bytes())["seed"] == 0


def test_the_manuals_example_runs(tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[1] / "docs/python.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    lines = ["path,speaker,label"]
    for index, row in enumerate(generate_rows()):
        path = write_audio(Path(f"{index}.wav"), row["audio"]["array"])
        lines.append(f"{path},{row['speaker']},{row['label']}")
    write_text(Path("clips.csv"), "\n".join(lines))
    exec(re.findall(r"(?s)```python\n(.*?)```", manual)[0], {})
    assert 0 <= float(capsys.readouterr().out.splitlines()[-1]) <= 1
