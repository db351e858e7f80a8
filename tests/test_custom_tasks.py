"""Tasks and corpora that users add by config alone."""

import csv
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import (
    format_textgrid,
    generate_noise,
    read_json,
    read_rows,
    run_command,
    run_train,
    train_successfully,
    write_audio,
    write_text,
)


def write_manifest(path, corpus, root):
    return write_text(path, run_command("describe", corpus, root, "--csv").out)


def write_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_clips(directory, speakers, labels=("angry", "sad")):
    rows = [(f"{speaker}{label}.wav", speaker, label) for speaker in speakers for label in labels]
    for seed, (name, *_) in enumerate(rows):
        write_audio(directory / name, generate_noise(0.3, seed))
    return write_rows(directory / "clips.csv", [("path", "speaker", "label"), *rows])


@pytest.mark.parametrize(("fold", "split"), [(1, "speaker"), (7, "leave_one_speaker_out")])
def test_a_third_task_on_iemocaps_audio_leaks_no_speaker(tiny, tiny_iemocap, tmp_path, fold, split):
    """The manifest has its own speaker names and no sessions, so only the files link them."""
    turns = sorted(tiny_iemocap.rglob("*.wav"))
    rows = [(p.stem, p, f"{p.stem[-4]}{9 - int(p.stem[4])}", p.stem[-4]) for p in turns]
    manifest = write_rows(tmp_path / "sex.csv", [("utterance", "path", "speaker", "label"), *rows])
    third_task = {"+sex.corpus": "csv", "+sex.root": manifest, "tasks": "[phoneme,emotion,sex]"}
    results = train_successfully(
        tmp_path / "run", tiny | third_task | {"fold": fold, "emotion.split": split}
    )
    assert list(results["tasks"]) == ["phoneme", "emotion", "sex"]
    assert results["tasks"]["sex"]["protocol"] in results["tasks"]["emotion"]["protocol"].replace(
        "partial copy; ", ""
    )
    splits = defaultdict(set)
    for row in read_rows(tmp_path / "run/splits.csv"):
        if row["task"] != "phoneme":
            splits[row["utterance"][4], row["utterance"][-4]].add(row["split"])
    assert [len(names) for names in splits.values()] == [1] * 10


def test_a_custom_task_trains_alone_without_the_demo(tmp_path):
    task = {"+mood.corpus": "csv", "+mood.root": write_clips(tmp_path, "abc"), "tasks": "[mood]"}
    small = {"net.hidden": "[8]", "trainer.max_epochs": 1, "min_epoch_batches": 1}
    result = run_train(tmp_path / "run", task | small)
    assert (result.status, "synthetic" in result.out) == (0, False)
    card = read_json(tmp_path / "run/model/model.json")["tasks"]["mood"]
    assert (card["classes"], card["resolution"]["hop_ms"]) == (["angry", "sad"], 40)


def test_pooled_corpora_keep_their_speakers_and_licenses_separate(tiny, tmp_path):
    pooled = {
        "+emotion.pool.csv.root": write_clips(tmp_path / "one", "abc"),
        "+emotion.pool.two.corpus": "csv",
        "+emotion.pool.two.root": write_clips(tmp_path / "two", "bcd", labels=("bored", "sad")),
    }
    emotion = train_successfully(tmp_path / "run", tiny | pooled)["tasks"]["emotion"]
    assert emotion["corpus"] == "iemocap+csv+csv"
    assert emotion["utterances"] == {"train": 34, "validation": 14, "test": 14}
    test_speakers = {row["speaker"] for row in read_rows(tmp_path / "run/predictions/emotion.csv")}
    assert test_speakers == {
        "iemocap:Ses01F",
        "iemocap:Ses01M",
        "one/clips.csv:a",
        "two/clips.csv:b",
    }
    card = read_json(tmp_path / "run/model/model.json")["tasks"]["emotion"]
    assert card["classes"] == ["angry", "bored", "happy", "neutral", "sad"]
    assert [(c["synthetic"], len(c["train_speakers"])) for c in card["corpora"]] == [
        (True, 6),
        (False, 1),
        (False, 1),
    ]


def test_a_pool_inherits_the_tasks_classes(tiny, tmp_path):
    pooled = {"+emotion.pool.csv.root": write_clips(tmp_path, "abc", ("angry", "bored", "sad"))}
    train_successfully(tmp_path / "run", tiny | pooled | {"emotion.classes": "[angry,sad]"})
    assert {row["label"] for row in read_rows(tmp_path / "run/splits.csv")} == {"", "angry", "sad"}


def test_a_copy_of_the_audio_is_linked_by_its_corpus_column(tiny, tiny_iemocap, tmp_path):
    copy = shutil.copytree(tiny_iemocap, tmp_path / "copy")
    rows = [(p, "IEMOCAP", p.stem[:5] + p.stem[-4], p.stem[-4]) for p in copy.rglob("*.wav")]
    manifest = write_rows(tmp_path / "sex.csv", [("path", "corpus", "speaker", "label"), *rows])
    third_task = {"+sex.corpus": "csv", "+sex.root": manifest, "tasks": "[emotion,sex]"}
    train_successfully(tmp_path / "run", tiny | third_task)
    assert len({(r["speaker"], r["split"]) for r in read_rows(tmp_path / "run/splits.csv")}) == 10


def test_a_pool_is_rejected_when_its_corpora_overlap_or_differ_in_level(tiny, tmp_path):
    duplicate = write_manifest(tmp_path / "m.csv", "iemocap", tiny["emotion.root"])
    assert (
        "is also in" in run_train(tmp_path / "a", tiny | {"+emotion.pool.csv.root": duplicate}).err
    )
    timed = {"+emotion.pool.timit.root": tiny["phoneme.root"]}
    assert "cannot be pooled" in run_train(tmp_path / "b", tiny | timed).err


def test_a_phone_absent_from_the_training_split_is_always_an_error(tiny, tmp_path):
    for speaker, rare in zip("abc", ("ʘ", "ǂ", "a"), strict=True):
        write_audio(tmp_path / "grids" / speaker / "1.wav")
        phones = [(0, 0.1, "a"), (0.1, 0.2, rare), (0.2, 0.3, "s")]
        write_text(tmp_path / "grids" / speaker / "1.TextGrid", format_textgrid(phones=phones))
    grids = {"phoneme": "textgrid", "phoneme.root": tmp_path / "grids", "tasks": "[phoneme]"}
    result = train_successfully(tmp_path / "run", tiny | grids)["tasks"]["phoneme"]
    rows = read_rows(tmp_path / "run/predictions/phoneme.csv")
    assert sum(row["label"] == "ʘ" for row in rows) == 10
    assert {row["predicted"] for row in rows} <= {"a", "s"}
    accuracy = np.mean([row["label"] == row["predicted"] for row in rows])
    assert (result["test"]["accuracy"], result["untrained_classes"]) == (accuracy, ["ǂ", "ʘ"])


def test_a_task_with_one_class_is_rejected(tiny, tmp_path):
    overrides = {"emotion": "csv", "emotion.root": write_clips(tmp_path, "abc", labels=["sad"])}
    assert (
        "train split of emotion has only 'sad'" in run_train(tmp_path / "run", tiny | overrides).err
    )


def test_faults_of_every_task_are_reported_together_or_skipped_and_counted(tiny, tmp_path):
    roots = {key: shutil.copytree(tiny[key], tmp_path / key) for key in tiny if ".root" in key}
    write_text(next(roots["phoneme.root"].rglob("SX11.WAV")), "version https://git-lfs")
    missing, undecodable = sorted(roots["emotion.root"].rglob("*F_impro01_F000.wav"))[:2]
    missing.unlink()
    write_audio(undecodable, np.full(4800, np.nan), subtype="FLOAT")
    result = run_train(tmp_path / "refused", tiny | roots)
    assert result.status == 1
    assert re.search(r"(?s)SX11.WAV: a Git LFS.*no audio file.*skip_faulty=true", result.err)

    tasks = train_successfully(tmp_path / "run", tiny | roots | {"skip_faulty": True})["tasks"]
    counts = [(task["skipped"], sum(task["utterances"].values())) for task in tasks.values()]
    assert counts == [(1, 31), (2, 48)]
    assert str(undecodable) in (tmp_path / "run/train.log").read_text(encoding="utf-8")
    only_emotion = {"emotion.root": roots["emotion.root"]}
    write_audio(missing)
    assert "not finite" in run_train(tmp_path / "late", tiny | only_emotion).err


def test_a_subset_of_sessions_trains_and_is_marked_partial(tiny, tiny_iemocap, tmp_path):
    root = shutil.copytree(tiny_iemocap, tmp_path / "c", ignore=shutil.ignore_patterns("*n[24]"))
    emotion = train_successfully(tmp_path / "run", tiny | {"emotion.root": root})["tasks"][
        "emotion"
    ]
    assert emotion["partial"]
    assert emotion["protocol"].endswith("partial copy; by session, fold 0 of 3")


def test_the_three_task_example_of_the_manual(real_speech, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
    recipe, _ = re.findall(r"(?s)```yaml\n(.*?)```", manual)
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(real_speech)
    write_text(Path("my/experiment/three.yaml"), recipe)
    write_manifest(Path("my/speakers.csv"), "emodb", "data/emodb")
    small = {"net.hidden": "[64]", "trainer.max_epochs": 3}
    result = run_train(Path("run"), {"experiment": "three"} | small, "--config-dir", "my")
    assert result.status == 0, result.err
    tasks = read_json(Path("run/results.json"))["tasks"]
    assert [task["corpus"] for task in tasks.values()] == ["timit", "cremad+emodb", "csv"]
    assert tasks["sex"]["test"]["unweighted_accuracy"] > 0.6


@pytest.mark.parametrize(
    ("name", "message"),
    [("net/sprop3", "sprop3.yaml: hidden by the built-in"), ("experiment/mine", "@package")],
)
def test_a_config_file_that_would_have_no_effect_is_rejected(tiny, tmp_path, name, message):
    write_text(tmp_path / "my" / f"{name}.yaml", "hidden: [4]\n")
    group, choice = name.split("/")
    result = run_train(tmp_path / "run", tiny | {group: choice}, "--config-dir", tmp_path / "my")
    assert message in result.err
