import re
from unittest.mock import patch

import hydra
import pytest

from mtlspeech import InputError, TrainConfig
from mtlspeech.cli.overrides import CONFIG_DIRECTORY
from mtlspeech.config import TaskConfig
from tests.helpers import compose_config, run_command, run_train, write_text

ROOTS = {"phoneme.root": "a", "emotion.root": "b"}
FILES = [(path.parent.name, path.stem) for path in sorted(CONFIG_DIRECTORY.glob("*/*.yaml"))]
CHOICES = [(group, choice) for group, choice in FILES if group not in ("corpus", "model", "logger")]


@pytest.mark.parametrize(("group", "choice"), CHOICES)
def test_every_config_composes(group, choice, tmp_path, request):
    manifest = write_text(tmp_path / "a.csv", "path,speaker,label\n")
    overrides = {group: choice} | dict.fromkeys(ROOTS, manifest)
    if encoder := {"whisper": "whisper", "pretrained": "whisper", "wav2vec2": "wav2vec2"}.get(
        choice
    ):
        overrides["feat.model"] = request.getfixturevalue(encoder)
    config = compose_config(overrides)
    selected = {"net": config.net.name, "feat": config.feat.name}
    for name, task in config.tasks.items():
        reader = task.sources[0].reader
        selected[name] = reader.name
        assert reader.model_dump() == type(reader)(root=manifest).model_dump(), (
            "the file and the reader have different defaults"
        )
    assert group == "experiment" or selected[group] == choice


@pytest.mark.parametrize("depth", [3, 4])
@pytest.mark.parametrize("family", ["sref", "sprop", "wsprop", "wsref"])
def test_a_networks_name_gives_its_sharing_depth_and_dropout(family, depth):
    config = compose_config(ROOTS | {"net": f"{family}{depth}", "dropout": 0.3})
    assert config.net.hidden == [2000, 1000, 1000]
    assert config.net.head_hidden == [1000] * (depth - 3)
    assert len(config.task_groups) == (1 if "prop" in family else 2)
    assert config.get_dropout("phoneme") == 0.3
    assert config.get_dropout("emotion") == (0 if family.startswith("w") else 0.3)


def test_table2_sweeps_the_papers_grid():
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        config = hydra.compose("train", ["experiment=table2"], return_hydra_config=True).hydra
    grid = {key: set(values.split(",")) for key, values in config.sweeper.params.items()}
    nets = {family + depth for family in ("sref", "sprop", "wsprop") for depth in "34"}
    assert grid == {"net": nets, "feat": {"mspec", "mfcc"}}
    assert config.mode.name == "MULTIRUN"


def test_slurm_jobs_are_requeued_after_a_timeout():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        config = hydra.compose("train", ["hydra/launcher=slurm"], return_hydra_config=True)
    assert config.hydra.launcher._target_.endswith("SlurmLauncher")
    assert config.hydra.launcher.max_num_timeout > 0


def test_the_demo_sizes_apply_only_to_keys_without_an_override():
    config = compose_config({"net.hidden": "[2000,1000,1000]", "emotion.batch_size": 77})
    assert config.demo
    assert config.net.hidden == [2000, 1000, 1000]
    assert [task.batch_size for task in config.tasks.values()] == [1024, 77]
    assert max(compose_config({}).net.hidden) < 1000


def test_roots_default_to_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TIMIT_ROOT", str(tmp_path / "t"))
    monkeypatch.setenv("IEMOCAP_ROOT", str(tmp_path / "i"))
    config = compose_config({})
    assert not config.demo
    assert [task.sources[0].reader.root.name for task in config.tasks.values()] == ["t", "i"]
    assert [task.batch_size for task in config.tasks.values()] == [4096, 1024]


@pytest.mark.parametrize("prefix", ["", "+"])
def test_custom_components_need_no_plus(prefix):
    overrides = {
        "net._target_": "torch.nn.GRU",
        "net.args.hidden_size": 8,
        "emotion.type": "classification",
        "emotion.loss._target_": "torch.nn.CrossEntropyLoss",
        "emotion.loss.args.label_smoothing": 0.2,
        "callbacks.timer._target_": "lightning.pytorch.callbacks.Timer",
        "callbacks.timer.args.verbose": "false",
    }
    config = compose_config({prefix + key: value for key, value in overrides.items()})
    assert (config.net.kind, config.net.custom_trunk.args) == ("custom", {"hidden_size": 8})
    assert config.tasks["emotion"].loss.args == {"label_smoothing": 0.2}
    assert config.tasks["phoneme"].loss is None
    assert config.callbacks["timer"].args == {"verbose": False}


def test_optimization_section_holds_the_flat_keys():
    overrides = {"patience": "null", "gradient_clip": 2, "accumulate_batches": 3}
    optimization = compose_config(overrides | {"cuda_graphs": "true"}).optimization
    assert optimization.model_dump(exclude_defaults=True) == {
        "patience": None,
        "gradient_clip": 2,
        "accumulate_batches": 3,
        "cuda_graphs": True,
    }


def test_train_config_defaults_equal_the_config_files():
    composed = compose_config(ROOTS)
    assert composed.model_copy(update={"tasks": {}}) == TrainConfig()
    optional_keys = {
        key for key, field in TaskConfig.model_fields.items() if not field.is_required()
    }
    for task in composed.tasks.values():
        assert task.model_dump(include=optional_keys, exclude_defaults=True) == {}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"net.args.width": 8}, "net._target_: needs a value"),
        ({"net.kind": "custom"}, "net._target_: needs a value"),
        ({"net._target_": "missing.Trunk"}, "net._target_=missing.Trunk: No module named"),
        ({"emotion.loss._target_": "torch.nn.Missing"}, "emotion.loss._target_=torch.nn.Missing"),
        ({"emotion.loss.weight": 2}, "emotion.loss.weight: no such setting"),
        ({"callbacks.timer._target_": "Timer"}, "callbacks.timer._target_=Timer"),
        ({"emotion.type": "ranking"}, "emotion.type=ranking"),
        ({"gradient_clip": 0}, "gradient_clip=0: should be greater than 0"),
        ({"accumulate_batches": 0}, "accumulate_batches=0"),
        ({"cuda_graphs": "maybe"}, "cuda_graphs=maybe"),
    ],
)
def test_invalid_value_is_reported_under_its_key(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        compose_config(ROOTS | overrides)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("speed", "no such argument of Lightning's Trainer"),
        ("limit_test_batches", "cannot be set; a run's results depend on it"),
        ("gradient_clip_val", "cannot be set; use gradient_clip"),
    ],
)
def test_trainer_keys_are_checked_before_any_corpus_is_read(key, cause, tmp_path):
    with patch("mtlspeech.api.prepare_tasks", side_effect=AssertionError):
        result = run_train(tmp_path, {f"+trainer.{key}": 1})
    assert result.err == f"error: trainer.{key}: {cause}\n"


def test_other_trainer_arguments_reach_lightning():
    options = compose_config({"+trainer.benchmark": "true"}).trainer.lightning_options
    assert options["benchmark"] is True


@pytest.mark.parametrize("command", ["train", "vowels"])
def test_help_equals_that_of_hydra(command):
    redundant_flag = "--config-name=" + command  # a second argument leaves the help to Hydra
    output = run_command(command, "--help").out
    assert output == run_command(command, "--help", redundant_flag).out
    assert "seed: 0" in output
