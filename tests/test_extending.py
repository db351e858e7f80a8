"""The code in docs/extending.md, and components that are added as one file."""

import importlib
import json
import re
import shutil
import sys
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import mtlspeech
from mtlspeech import InputError, Recognizer, tasks
from mtlspeech.corpora.audio import read_audio
from mtlspeech.models import trunks
from tests.helpers import (
    generate_noise,
    read_json,
    read_rows,
    run_command,
    run_train,
    train_successfully,
    write_audio,
    write_text,
)

TESTS = Path(__file__).parent
PAGE = (TESTS.parent / "docs/extending.md").read_text(encoding="utf-8")
GRU, TRANSFORMER, LOSS = re.findall(r"(?s)```python\n(.*?)```", PAGE)
IMPORT_MARKER = "\nopen(__file__ + '.imported', 'w').close()\n"


@pytest.fixture(scope="module")
def code_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("code")
    write_text(directory / "my_trunk.py", GRU + TRANSFORMER + IMPORT_MARKER)
    write_text(directory / "my_loss.py", LOSS)
    return directory


def enter_directory(monkeypatch, directory):
    """Start as the `mtlspeech` script does, without the working directory on `sys.path`."""
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", directory)])
    for name in ("my_trunk", "my_loss"):
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def _enter_code_directory(code_directory, monkeypatch):
    enter_directory(monkeypatch, str(code_directory))


@pytest.fixture(scope="module", params=["Gru", "Transformer"])
def trunk_overrides(request, tiny):
    trunk = {"net._target_": f"my_trunk.{request.param}", "net.args.width": 8, "net.args.layers": 1}
    overrides = tiny | trunk | {"trainer.max_epochs": 1, "learning_rate": 0.01}
    overrides.pop("net.hidden")
    return overrides | ({"net.args.heads": 1} if request.param == "Transformer" else {})


@pytest.fixture(scope="module")
def runs(trunk_overrides, code_directory, tmp_path_factory):
    """The run directories of a sweep, by `net.shared`."""
    sweep = tmp_path_factory.mktemp("sweep")
    with pytest.MonkeyPatch.context() as monkeypatch:
        enter_directory(monkeypatch, str(code_directory))
        result = run_train(sweep, trunk_overrides | {"net.shared": "true,false"}, "-m")
    assert result.status == 0, result.err
    return {read_json(path)["shared"]: path.parent for path in sweep.glob("*/results.json")}


def run_json_command(*arguments):
    result = run_command(*arguments)
    assert result.status == 0, result.err
    return json.loads(result.out)


def export_session(run, path, *flags):
    result = run_command("export", run, path, *flags)
    assert result.status == 0, result.err
    return onnxruntime.InferenceSession(path)


def assert_stored_emotion_is_reproduced(run, tiny_iemocap):
    row = read_rows(run / "predictions/emotion.csv")[0]
    path = next(tiny_iemocap.rglob(f"{row['utterance']}.wav"))
    prediction = run_json_command("predict", run, path, "--format=json", "--trust-code")
    actual = prediction["emotion"]["probabilities"]
    assert actual == pytest.approx({name: float(row[f"p_{name}"]) for name in actual}, abs=1e-4)


@pytest.mark.parametrize(
    ("source", "name"), [(GRU, "Gru"), (TRANSFORMER, "Transformer")], ids=[0, 1]
)
def test_example_is_short_and_independent_of_padding(source, name):
    assert len(source.splitlines()) < 20
    exec(source, namespace := {})
    trunk, features = namespace[name](6, width=8).eval(), torch.randn(2, 9, 6)
    padded = trunk(features, torch.tensor([4, 9]))[:1, :4]
    torch.testing.assert_close(padded, trunk(features[:1, :4], torch.tensor([4])))
    reversed_output = trunk(features[:1, :4].flip(1), torch.tensor([4]))
    assert not torch.allclose(reversed_output.flip(1), padded, atol=1e-3)  # order matters


def test_custom_trunk_predicts_and_evaluates_as_in_its_test(runs, tiny_iemocap):
    for is_shared, run in runs.items():
        card = read_json(run / "model/model.json")
        assert (card["format"], len(card["networks"])) == (2, 1 if is_shared else 2)
        assert_stored_emotion_is_reproduced(run, tiny_iemocap)
    arguments = runs[True], "emotion", "iemocap", tiny_iemocap, "--json", "--trust-code"
    expected = read_json(runs[True] / "results.json")["tasks"]["emotion"]["test"]["accuracy"]
    assert run_json_command("evaluate", *arguments)["test"]["accuracy"] == pytest.approx(expected)


def test_exported_custom_trunk_matches_recognizer(runs, trunk_overrides, speech, tmp_path):
    run = runs["Gru" in trunk_overrides["net._target_"]]  # one shared model, and one separate
    session = export_session(run, tmp_path / "model.onnx", "--trust-code")
    recognizer = Recognizer.load(run, window=100, trust_code=True)
    for sample_count in (1, 1600, 50_000, 16_000 * 60):  # the shortest with two chunks
        audio = np.resize(speech[3000:], sample_count)
        phones, emotion = session.run(["phoneme", "emotion"], {"waveform": audio})
        expected = recognizer.posteriors(audio, 16_000, task="phoneme")
        np.testing.assert_allclose(phones, expected, atol=1e-3)
        if sample_count > 16_000:
            probabilities = recognizer(audio, 16_000).labels["emotion"].probabilities
            np.testing.assert_allclose(emotion, list(probabilities.values()), atol=1e-3)


def test_init_copies_custom_trunk(runs, trunk_overrides, tmp_path):
    overrides = trunk_overrides | {"init": runs[True], "learning_rate": 1e-9}
    assert train_successfully(tmp_path, overrides)["init"]["heads_kept"] == ["phoneme", "emotion"]
    expected, actual = (load_file(r / "model/weights.safetensors") for r in (runs[True], tmp_path))
    torch.testing.assert_close(actual, expected)


def test_nothing_is_imported_without_trust(runs, trunk_overrides, tiny, code_directory, tmp_path):
    run, target = runs[True], trunk_overrides["net._target_"]
    (marker := code_directory / "my_trunk.py.imported").unlink(missing_ok=True)
    audio = write_audio(tmp_path / "a.wav")
    for name, *arguments in (
        ["predict", audio],
        ["evaluate", "emotion", "iemocap", tiny["emotion.root"]],
        ["export", tmp_path / "model.onnx"],
    ):
        result = run_command(name, run, *arguments)
        assert result.status == 1
        assert re.search(f"{target}.*--trust-code", result.err)
    with pytest.raises(InputError, match=f"{target}.*trust_code=True"):
        Recognizer.load(run)
    with pytest.raises(InputError, match=f"{target}.*trust_code=True"):
        mtlspeech.evaluate_model(run, "emotion", [{"path": audio, "speaker": 1, "label": "sad"}])
    assert f"need net._target_={target}" in run_train(tmp_path / "init", tiny | {"init": run}).err

    assert run_command("report", run.parent, "--out", tmp_path / "report").status == 0
    scores = read_rows(tmp_path / "report/scores.csv")
    actual = [
        float(r["value"]) for r in scores if (r["task"], r["score"]) == ("emotion", "accuracy")
    ]
    results = (read_json(run / "results.json")["tasks"]["emotion"] for run in runs.values())
    assert sorted(actual) == pytest.approx(sorted(result["test"]["accuracy"] for result in results))

    assert not marker.exists()
    Recognizer.load(run, trust_code=True)
    assert marker.exists()


def test_model_directory_is_not_searched_for_code(runs, tmp_path, monkeypatch):
    directory = shutil.copytree(runs[True] / "model", tmp_path / "model")
    write_text(directory / "my_trunk.py", GRU + TRANSFORMER + IMPORT_MARKER)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="No module named 'my_trunk'"):
        Recognizer.load(directory, trust_code=True)
    assert not list(directory.glob("*.imported"))


@pytest.mark.parametrize(
    ("class_name", "experiment"), [("Transformer", "scratch"), ("Gru", "pretrained")]
)
def test_custom_trunk_trains_in_recipe(
    class_name, experiment, tiny, tiny_iemocap, tmp_path, request
):
    overrides = tiny | {"experiment": experiment, "trainer.max_epochs": 1, "net.args.width": 8}
    if experiment == "pretrained":
        overrides |= {"feat": "wav2vec2", "feat.model": request.getfixturevalue("wav2vec2")}
    train_successfully(tmp_path, overrides | {"net._target_": f"my_trunk.{class_name}"})
    assert_stored_emotion_is_reproduced(tmp_path, tiny_iemocap)


def test_ddp_processes_import_from_working_directory(tiny, tiny_iemocap, tmp_path):
    components = {"net._target_": "my_trunk.Gru", "emotion.loss._target_": "my_loss.Focal"}
    overrides = {"net.args.width": 8, "trainer.devices": 2, "emotion.batch_size": 64}
    train_successfully(tmp_path, tiny | components | overrides | {"tasks": "[emotion]"})
    assert_stored_emotion_is_reproduced(tmp_path, tiny_iemocap)


def test_notebook_class_trains_from_python(tiny, tiny_iemocap, tmp_path, monkeypatch):
    exec(GRU, namespace := {"__name__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Gru", namespace["Gru"], raising=False)
    config = {key: value for key, value in tiny.items() if key != "net.hidden"}
    config |= {"tasks": ["emotion"], "net": {"_target_": "__main__.Gru", "args": {"width": 4}}}
    mtlspeech.train_model(config, tmp_path)
    assert_stored_emotion_is_reproduced(tmp_path, tiny_iemocap)


def test_focal_loss_with_zero_gamma_is_cross_entropy(tiny, tmp_path):
    focal = {"emotion.loss._target_": "my_loss.Focal", "emotion.loss.args.gamma": 0}
    weights = []
    for name, loss in enumerate([{}, focal, focal | {"emotion.loss.args.gamma": 2}]):
        train_successfully(tmp_path / str(name), tiny | {"tasks": "[emotion]"} | loss)
        weights.append(
            load_file(tmp_path / f"{name}/model/weights.safetensors")["0.trunk.0.weight"]
        )
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=1e-5)
    assert not torch.allclose(weights[2], weights[0], rtol=0, atol=1e-4)
    assert Recognizer.load(tmp_path / "2").classes.keys() == {"emotion"}  # without trust_code


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"net._target_": "my_trunk.Lstm"}, "net._target_=my_trunk.Lstm: module 'my_trunk' has no"),
        (
            {"net._target_": "my_trunk.Gru", "net.args.size": 8},
            "unexpected keyword argument 'size'",
        ),
        ({"net._target_": "torch.nn.Identity"}, "with an integer output_size"),
        ({"net._target_": "tests.inference.trunks.Subsampling"}, "expected [batch, time, output"),
    ],
)
def test_invalid_trunk_is_reported(overrides, cause, tiny, tmp_path):
    result = run_train(tmp_path, tiny | overrides)
    assert result.status == 1
    assert cause in result.err


@pytest.fixture
def _add_plugins(tmp_path, monkeypatch):
    """Add one file to `mtlspeech.tasks`, and one to `mtlspeech.models.trunks`."""
    plugins = {"regression": tasks, "gated": trunks}
    for name, package in plugins.items():
        source = (TESTS / f"plugins/{name}.py").read_text(encoding="utf-8")
        directory = write_text(tmp_path / name / f"plugin_{name}.py", source).parent
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(directory)])
    importlib.invalidate_caches()
    yield
    for name, package in plugins.items():
        sys.modules.pop(f"{package.__name__}.plugin_{name}", None)


def write_age_manifest(directory, ages=(20, 45, 70)):
    """Each speaker has a noisy tone for each of `ages`, with a frequency that identifies it."""
    times, rows = np.arange(6400) / 16_000, ["path,speaker,label,age"]
    for speaker, (index, age) in product(range(6), enumerate(ages)):
        tone = np.sin(2 * np.pi * 500 * (index + 1) * times) * np.hanning(len(times)) / 3
        samples = tone + generate_noise(0.4, seed=(speaker, index)) / 10
        path = write_audio(directory / f"{speaker}-{index}.wav", samples)
        rows.append(f"{path.name},s{speaker},tone,{age}")
    return write_text(directory / "ages.csv", "\n".join(rows))


@pytest.fixture
def age_overrides(tiny, tmp_path, _add_plugins):
    manifest = write_age_manifest(tmp_path / "corpus")
    task = {"+age.type": "age_regression", "+age.corpus": "csv", "+age.root": manifest}
    return tiny | task | {"tasks": "[emotion,age]", "+age.batch_size": 256}


def test_new_task_type_and_trunk_work_in_every_command(age_overrides, tiny_iemocap, tmp_path):
    sweep = {
        "net.kind": "gated",
        "net.shared": "true,false",
        "trainer.max_epochs": 4,
        "min_epoch_batches": 16,
    }
    result = run_train(tmp_path / "sweep", age_overrides | sweep, "-m")
    assert result.status == 0, result.err
    runs = {read_json(p)["shared"]: p.parent for p in tmp_path.glob("sweep/*/results.json")}
    results = {key: read_json(run / "results.json")["tasks"]["age"] for key, run in runs.items()}
    run, rows = runs[True], read_rows(runs[True] / "predictions/age.csv")
    mae = np.mean([abs(float(row["age"]) - float(row["predicted"])) for row in rows])
    assert (results[True]["metric"], results[True]["test"]) == ("mae", {"mae": pytest.approx(mae)})
    assert mae < 13  # predicting the mean gives 16.7
    assert_stored_emotion_is_reproduced(run, tiny_iemocap)

    curves = read_rows(runs[False] / "curves.csv")
    errors = [float(row["value"]) for row in curves if row["curve"] == "age/validation_mae"]
    assert results[False]["best_epoch"] == np.argmin(errors) + 1 != np.argmax(errors) + 1

    report = run_command("report", tmp_path / "sweep", "--out", tmp_path / "report")
    gain = results[False]["test"]["mae"] - mae
    assert re.search(rf"(?s) {mae:.3f}.*{re.escape(f'{gain:+.3f}')}", report.out)
    scores = read_rows(tmp_path / "report/scores.csv")
    assert pytest.approx(mae) in [float(row["value"]) for row in scores if row["score"] == "mae"]

    arguments = "evaluate", run, "age", "csv", age_overrides["+age.root"]
    assert run_json_command(*arguments, "--json")["test"] == pytest.approx({"mae": mae}, abs=1e-3)
    assert "MAE" in run_command(*arguments).out

    audio, years = tmp_path / "corpus" / rows[0]["utterance"], float(rows[0]["predicted"])
    for format_name in ("table", "json", "csv", "textgrid"):
        flags = ["--plot"] if format_name == "table" else ["--format", format_name]
        assert run_command("predict", run, audio, "--out", tmp_path / "out", *flags).status == 0
    files = {path.suffix: path for path in (tmp_path / "out").iterdir()}
    assert f"age: {years:.1f} years" in files[".txt"].read_text(encoding="utf-8")
    assert f'"{years:.1f} years"' in files[".TextGrid"].read_text(encoding="utf-8")
    assert read_json(files[".json"])["age"] == {"years": pytest.approx(years, abs=1e-3)}
    assert float(read_rows(files[".csv"])[-1]["years"]) == pytest.approx(years, abs=1e-3)
    assert files[".png"].read_bytes().startswith(b"\x89PNG")

    session = export_session(run, tmp_path / "model.onnx")
    (output,) = session.run(["age"], {"waveform": read_audio(audio)})
    assert output.tolist() == pytest.approx([years], abs=0.05)


def test_annotation_column_is_required_and_part_of_run_identity(age_overrides, tmp_path):
    overrides = age_overrides | {"tasks": "[age]"}
    train_successfully(tmp_path / "run", overrides)
    write_age_manifest(tmp_path / "corpus", ages=(20, 45, 71))
    assert "labels of age have changed" in run_train(tmp_path / "run", overrides).err
    write_age_manifest(tmp_path / "corpus", ages=(20, 45, ""))
    assert "0-2.wav has no value in the column 'age'" in run_train(tmp_path / "new", overrides).err
