import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import mtlspeech
from mtlspeech import Recognizer
from mtlspeech.corpora.audio import read_audio
from tests.helpers import run_command, train_successfully, write_audio


@pytest.fixture(scope="module", params=["shared", "separate"])
def exported_model(request, tiny, tiny_run, tmp_path_factory):
    directory, run = tmp_path_factory.mktemp("onnx"), tiny_run
    if request.param == "separate":
        train_successfully(run := directory / "run", tiny | {"net": "sref4", "feat": "mfcc"})
    assert run_command("export", run, directory / "model.onnx").status == 0
    return directory / "model.onnx", Recognizer.load(run)


@pytest.mark.parametrize("sample_count", [1, 399, 401, 1600, 16_000, 16_000 * 42])
def test_graph_matches_recognizer_at_any_length(exported_model, speech, sample_count):
    path, recognizer = exported_model
    audio = np.resize(speech[3000:], sample_count)
    session = onnxruntime.InferenceSession(path)
    phones, emotion = session.run(["phoneme", "emotion"], {"waveform": audio})
    expected = recognizer.posteriors(audio, 16_000, task="phoneme")
    np.testing.assert_allclose(phones, expected, atol=2e-3)
    assert emotion.sum() == pytest.approx(1, abs=1e-5)
    if sample_count >= 16_000:
        label = recognizer(audio, 16_000).labels["emotion"]
        np.testing.assert_allclose(emotion, list(label.probabilities.values()), atol=1e-3)


def test_single_file_has_classes_and_no_source_paths(exported_model):
    path, recognizer = exported_model
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == {t: list(c) for t, c in recognizer.classes.items()}
    assert [file.name for file in path.parent.glob("*.*")] == ["model.onnx"]
    assert str(Path(mtlspeech.__file__).parent).encode() not in path.read_bytes()


def test_manual_example_runs_without_torch(exported_model, speech):
    path, recognizer = exported_model
    page = (Path(__file__).parents[1] / "docs/prediction.md").read_text(encoding="utf-8")
    (example,) = [code for code in re.findall(r"(?s)```python\n(.*?)```", page) if "onnx" in code]
    audio = write_audio(path.parent / "sound" / "a.wav", speech[:40_000])
    code = "import sys; sys.modules['torch'] = None\n" + example.replace("a.wav", "sound/a.wav")
    output = subprocess.check_output([sys.executable, "-c", code], cwd=path.parent, text=True)
    assert output.split()[0] == recognizer(audio).labels["emotion"].label


def test_file_with_another_suffix_is_not_overwritten(tiny_run, tmp_path):
    audio = write_audio(tmp_path / "a.wav")
    assert "should end in .onnx" in run_command("export", tiny_run, audio).err
    assert len(read_audio(audio)) == 4800
