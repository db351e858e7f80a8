import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.helpers import read_json, run_train, train_successfully, write_text

TRUNK_LAYERS = {"0.trunk.0", "0.trunk.1", "0.trunk.2"}


@pytest.fixture
def init_overrides(tiny, tiny_run):
    """Overrides that start from `tiny_run`, with its widths and a negligible learning rate."""
    overrides = {key: value for key, value in tiny.items() if key != "net.hidden"}
    return overrides | {"init": tiny_run, "learning_rate": 1e-12}


def find_unchanged_layers(first_run, second_run):
    before, after = (
        load_file(run / "model/weights.safetensors") for run in (first_run, second_run)
    )
    names = (name for name in before if name.endswith("weight") and name in after)
    return {
        name.removesuffix(".weight")
        for name in names
        if before[name].shape == after[name].shape and np.allclose(before[name], after[name])
    }


def test_initial_weights_give_the_initial_models_scores(init_overrides, tiny_run, tmp_path):
    before, after = (
        read_json(tiny_run / "results.json"),
        train_successfully(tmp_path, init_overrides),
    )
    assert after["init"]["heads_kept"] == ["phoneme", "emotion"]
    for name, task in before["tasks"].items():
        assert after["tasks"][name]["test"] == pytest.approx(task["test"], abs=1e-4)
    assert str(tiny_run) not in (tmp_path / "model/model.json").read_text(encoding="utf-8")


def test_head_with_different_classes_is_reinitialized(init_overrides, tiny_run, tmp_path):
    results = train_successfully(tmp_path, init_overrides | {"emotion.labels": "{sad:blue}"})
    assert results["init"]["heads_kept"] == ["phoneme"]
    assert find_unchanged_layers(tiny_run, tmp_path) == TRUNK_LAYERS | {"0.branches.0.output"}


def test_seen_test_speakers_are_rejected_or_noted_in_the_protocol(init_overrides, tmp_path):
    result = run_train(tmp_path / "a", init_overrides | {"fold": 2})
    assert result.status == 1
    assert "trained on 2 of emotion's 2 test speakers (Ses04F, Ses04M)" in result.err
    results = train_successfully(
        tmp_path / "b", init_overrides | {"fold": 2, "allow_known_speakers": True}
    )
    assert "learnt from 2 of 2 test speakers" in results["tasks"]["emotion"]["protocol"]


def test_seen_speakers_are_matched_by_audio_through_a_chain_of_models(
    init_overrides, tiny_iemocap, tmp_path
):
    train_successfully(tmp_path / "phones", init_overrides | {"tasks": "[phoneme]"})
    card = read_json(tmp_path / "phones/model/model.json")
    assert [corpus["name"] for corpus in card["earlier_corpora"]] == ["timit", "iemocap"]

    corpus_copy = shutil.copytree(tiny_iemocap, tmp_path / "copy")
    rows = [f"{p},actor{p.stem[4]}{p.stem[-4]},{p.stem[-4]}" for p in corpus_copy.rglob("*.wav")]
    manifest = write_text(tmp_path / "sex.csv", "\n".join(["path,speaker,label", *rows]))
    sex = {"+sex.corpus": "csv", "+sex.root": manifest, "tasks": "[sex]"}
    result = run_train(tmp_path / "sex", init_overrides | sex | {"init": tmp_path / "phones"})
    assert "trained on 1 of sex's 2 test speakers (actor3M)" in result.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"feat": "mfcc"}, "its weights need feat=mspec"),
        ({"net.hidden": "[8]"}, "its weights need net.hidden=[24,16,16]"),
        ({"init": "nowhere"}, "nowhere: no such directory"),
    ],
)
def test_incompatible_initial_model_is_rejected(init_overrides, tmp_path, overrides, message):
    assert message in run_train(tmp_path, init_overrides | overrides).err
