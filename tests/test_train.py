"""`mtlspeech train`, end to end."""

import shutil
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import pytest

from mtlspeech.corpora.readers.timit import TimitReader
from tests.helpers import read_json, read_rows, run_command, run_train, train_successfully


def test_equal_seeds_give_equal_results(tiny, tmp_path):
    seeds = {"a": 0, "b": 1, "c": 0}
    results = [
        train_successfully(tmp_path / name, tiny | {"seed": seed}) for name, seed in seeds.items()
    ]
    weights = [(tmp_path / name / "model/weights.safetensors").read_bytes() for name in seeds]
    assert results[0] == results[2]
    assert weights[0] == weights[2] != weights[1]


def test_folds_of_an_official_split_use_different_seeds(tiny, tmp_path):
    overrides = tiny | {"tasks": "[phoneme]"}
    first, second = (
        train_successfully(tmp_path / str(n), overrides | {"fold": n})["tasks"] for n in (0, 1)
    )
    assert first["phoneme"]["utterances"] == second["phoneme"]["utterances"]
    assert first["phoneme"]["test"] != second["phoneme"]["test"]


def test_sweep_names_its_runs_and_folds_have_disjoint_speakers(tiny, tmp_path):
    result = run_train(tmp_path, tiny | {"fold": "0,1,2,3,4", "trainer.max_epochs": 1}, "-m")
    assert result.status == 0
    runs = sorted(path.parent for path in tmp_path.glob("*/results.json"))
    assert len(runs) == 5
    for fold, run in enumerate(runs):
        assert run.name.startswith(f"wsprop3_mspec_dropout0.5_fold{fold}_seed0")
        splits_by_speaker = defaultdict(set)
        for row in read_rows(run / "splits.csv"):
            splits_by_speaker[row["speaker"]].add(row["split"])
        assert [len(splits) for splits in splits_by_speaker.values()] == [1] * 14
        accuracy = read_json(run / "results.json")["tasks"]["phoneme"]["test"]["accuracy"]
        assert ["wsprop3", "mspec", str(fold), f"{100 * accuracy:.1f}"] in [
            line.split()[:4] for line in result.out.splitlines()
        ]


def test_short_run_learns_the_demo_speech_and_is_marked_synthetic(tmp_path):
    result = run_train(tmp_path, {"trainer.max_epochs": 15})
    assert "synthetic" in result.out.splitlines()[0]
    results = read_json(tmp_path / "results.json")
    assert results["synthetic"]
    assert 0.4 < results["tasks"]["phoneme"]["test"]["accuracy_without_silence"] < 1
    assert 0.5 < results["tasks"]["emotion"]["test"]["unweighted_accuracy"] < 1


def test_short_run_learns_real_speech(real_speech, tmp_path):
    overrides = {
        "phoneme.root": real_speech / "timit-sample",
        "emotion": "cremad",
        "emotion.root": real_speech / "crema-d",
        "net.hidden": "[256,256,256]",
        "phoneme.batch_size": 1024,
        "trainer.max_epochs": 15,
    }
    results = train_successfully(tmp_path, overrides)
    assert not results["synthetic"]
    phoneme_scores = results["tasks"]["phoneme"]["test"]
    assert phoneme_scores["accuracy"] > 0.4
    assert phoneme_scores["per"] < 2 / 3 * phoneme_scores["per_without_decoding"]
    assert results["tasks"]["emotion"]["test"]["unweighted_accuracy"] > 0.45


def test_single_task_needs_no_other_root(tiny, tmp_path):
    overrides = tiny | {"tasks": "[emotion]", "phoneme.root": "null", "emotion.split": "random"}
    (task,) = train_successfully(tmp_path, overrides)["tasks"].values()
    assert "random" in task["protocol"]


def test_sweep_accepts_paths_with_special_characters(tiny, tiny_timit, tmp_path):
    root = shutil.copytree(tiny_timit, tmp_path / "내 자료, v=2 [it's] (~new)")
    sweep_directory = tmp_path / "결과 [1], a=b"
    assert run_train(sweep_directory, tiny | {"phoneme.root": root}, "-m").status == 0
    assert len(list(sweep_directory.glob("*/results.json"))) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"phoneme.root": "nowhere"}, "nowhere: no such directory"),
        ({"emotion.root": Path(__file__).parent}, "tests: no iemocap utterances"),
        ({"emotion.root": "null"}, "emotion.root: not given"),
        ({"phoneme.root": "", "emotion.root": ""}, "phoneme.root: not given"),
        ({"phoneme.root": "null", "emotion.root": "null", "emotion": "cremad"}, "root: not given"),
        ({"net": "sprop5"}, "net=sprop5: should be one of conv, sprop3"),
        ({"droput": 0.1}, "droput: no such setting"),
        ({"+droput": 0.1}, "droput: no such setting"),
        ({"+emotion.roots": "a"}, "emotion.roots: no such setting"),
        ({"net": "sref3,sprop3"}, "add -m"),
        ({"net.hidden": "[1,"}, "net.hidden=[1,: not a valid"),
        ({"dropout": 1}, "dropout=1: should be less than 1"),
        ({"dropout": "half"}, "dropout=half: should be a valid number"),
        ({"fold": 5}, "fold=5: should be less than 5"),
        ({"net.hidden": "[8,0]"}, "net.hidden.1=0"),
        ({"emotion.batch_size": 0}, "emotion.batch_size=0"),
        ({"emotion.split": "session"}, "emotion.split=session: should be 'speaker'"),
        ({"phoneme.hop_ms": 20}, "phoneme.hop_ms=20: frame labels are scored every 10 ms"),
        ({"phoneme.metric": "f1"}, "phoneme.metric=f1: should be accuracy or"),
        ({"+sex.corpus": "csv"}, "sex: not in tasks; add tasks=[phoneme,emotion,sex]"),
        ({"tasks": "[accent]"}, "tasks=['accent']: should list"),
        ({"trainer.max_epochs": 0}, "trainer.max_epochs=0"),
        ({"trainer.max_time": 60}, "trainer.max_time=60: should be DD:HH:MM:SS"),
        ({"trainer.min_epochs": "abc"}, "trainer.min_epochs=abc"),
        ({"trainer.limit_val_batches": "abc"}, "trainer.limit_val_batches=abc: should be a number"),
        ({"trainer.profiler": True}, "trainer.profiler=True: should be 'simple'"),
        ({"trainer.max_steps": 2}, "before any epoch is validated"),
        ({"trainer.accelerator": "abacus"}, "abacus"),
        ({"+trainer.speed": 11}, "speed"),
        ({"+trainer.limit_test_batches": 1}, "trainer.limit_test_batches: cannot be set"),
        ({"learning_rate": 1e30}, "phoneme/train_loss is not finite in epoch 1"),
    ],
)
def test_bad_input_gives_one_error_line_status_1_and_no_results(tiny, tmp_path, overrides, message):
    result = run_train(tmp_path, tiny | overrides | {"trainer.enable_progress_bar": False})
    (error,) = [line for line in result.err.splitlines() if line.startswith("error: ")]
    assert message in error
    assert result.status == 1
    assert "demo" not in result.out
    assert not (tmp_path / "results.json").exists()


def test_timit_without_its_test_directory_reports_an_empty_split(tiny, tiny_timit, tmp_path):
    shutil.copytree(tiny_timit / "TRAIN", tmp_path / "half" / "TRAIN")
    result = run_train(tmp_path / "run", tiny | {"phoneme.root": tmp_path / "half"})
    assert "half: the validation split of phoneme is empty" in result.err
    assert result.status == 1


def test_failed_job_fails_the_sweep_but_not_its_other_jobs(tiny, tmp_path):
    result = run_train(tmp_path, tiny | {"dropout": "2,0.1"}, "-m")
    assert result.status == 1
    assert "1 of 2 jobs failed" in result.err
    assert [read_json(path)["dropout"] for path in tmp_path.glob("*/results.json")] == [0.1]


def test_crash_is_reported_and_its_traceback_logged(tiny, tmp_path):
    with patch("mtlspeech.training.run.save_splits", side_effect=MemoryError("out of memory")):
        result = run_train(tmp_path, tiny)
    assert (result.status, "error: MemoryError: out of memory" in result.err) == (1, True)
    assert "Traceback" in (tmp_path / "train.log").read_text(encoding="utf-8")


def test_long_fault_list_is_truncated_on_stderr_and_complete_in_the_log(
    tiny, tiny_iemocap, tmp_path
):
    root = shutil.copytree(tiny_iemocap, tmp_path / "clone")
    for path in root.rglob("*.wav"):
        path.write_bytes(b"version https://git-lfs")
    result = run_train(tmp_path / "run", tiny | {"emotion.root": root})
    assert (result.err.count("Git LFS"), "and 30 more" in result.err) == (20, True)
    assert (tmp_path / "run/train.log").read_text(encoding="utf-8").count("Git LFS") == 50


def test_task_summary_counts_included_and_excluded_utterances(tiny, tmp_path):
    assert (
        "emotion: 50 utterances of iemocap (a partial copy), 10 speakers, 4 classes "
        "(angry, happy, neutral, sad); left out 10 labelled frustrated"
    ) in run_train(tmp_path, tiny).out.splitlines()


def test_help_lists_the_choices_and_settings():
    result = run_command("train", "--help")
    assert result.status == 0
    assert "wsprop4" in result.out
    assert "patience: 10" in result.out


def test_sweep_reads_a_corpus_once_for_each_reader_config(tiny, tmp_path):
    grid = {"phoneme.include_sa": "false,true", "fold": "0,1", "trainer.max_epochs": 1}
    with patch.object(
        TimitReader, "collect_utterances", autospec=True, side_effect=TimitReader.collect_utterances
    ) as collect_mock:
        assert run_train(tmp_path, tiny | grid | {"tasks": "[phoneme]"}, "-m").status == 0
    assert [call.args[0].include_sa for call in collect_mock.call_args_list] == [False, True]
    assert len({len(read_rows(path)) for path in tmp_path.glob("*/splits.csv")}) == 2
