import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from pydantic import TypeAdapter, ValidationError

from mtlspeech import Recognizer, features
from mtlspeech.errors import InputError
from mtlspeech.features.base import SPECTRAL_KEYS, StoredFrontend, get_frontend_class
from tests.helpers import MSPEC, read_json, read_rows, run_train, train_successfully, write_text

CUSTOM_FRONTEND = """
from mtlspeech.features.base import Frontend
from mtlspeech.features.extraction import Extractor, pad_to_length


class AutocorrelationFrontend(Frontend, frozen=True):
    names = ("autocorrelation",)
    lags: int = 12

    @property
    def frame_size(self):
        return self.lags

    def build_extractor(self, resolutions):
        return AutocorrelationExtractor(self.lags, resolutions)


class AutocorrelationExtractor(Extractor):
    def __init__(self, lags, resolutions):
        super().__init__(resolutions, max(resolution.window for resolution in resolutions))
        self.lags = lags

    def forward(self, waveforms):
        return [
            [self.compute_features(waveform, resolution) for waveform in waveforms]
            for resolution in self.resolutions
        ]

    def compute_features(self, waveform, resolution):
        window, hop = resolution.window, resolution.hop
        shifted = pad_to_length(waveform, window).unfold(0, window, hop).unfold(1, self.lags, 1)
        return (shifted * shifted[..., :1]).mean(dim=1)
"""


@pytest.fixture
def _custom_frontend(tmp_path, monkeypatch):
    """Add one file to the package `mtlspeech.features`."""
    path = write_text(tmp_path / "package" / "autocorrelation.py", CUSTOM_FRONTEND)
    monkeypatch.setattr(features, "__path__", [*features.__path__, str(path.parent)])
    importlib.invalidate_caches()
    yield
    sys.modules.pop("mtlspeech.features.autocorrelation", None)


@pytest.mark.usefixtures("_custom_frontend")
def test_a_frontend_in_one_new_file_trains_and_predicts(tiny, tiny_iemocap, tmp_path):
    run_directory = tmp_path / "run"
    overrides = tiny | {"feat.name": "autocorrelation", "+feat.lags": 9}
    assert train_successfully(run_directory, overrides)["feat"] == "autocorrelation"
    task_card = read_json(run_directory / "model/model.json")["tasks"]["emotion"]
    assert task_card["feature"] == {"name": "autocorrelation", "lags": 9}
    assert len(task_card["normalisation"]["mean"]) == 9

    rows = read_rows(run_directory / "predictions/emotion.csv")
    paths = [next(tiny_iemocap.rglob(f"{row['utterance']}.wav")) for row in rows]
    recognitions = Recognizer.load(run_directory).each(paths)
    actual = [recognition.labels["emotion"].probabilities["sad"] for recognition in recognitions]
    assert actual == pytest.approx([float(row["p_sad"]) for row in rows], abs=1e-4)
    assert len(set(actual)) > 1

    error = run_train(tmp_path / "init", overrides | {"init": run_directory, "+feat.lags": 8}).err
    assert "feat.lags=9" in error


def test_an_unknown_name_is_rejected_with_the_choices():
    message = r"feat\.name=plp: should be one of .*mfcc, mspec, wav2vec2, whisper"
    with pytest.raises(InputError, match=message):
        get_frontend_class("plp")
    with pytest.raises(ValidationError, match=message):
        TypeAdapter(StoredFrontend).validate_python({"name": "plp"})


@pytest.mark.parametrize("value", [None, [], {}, {"name": []}, MSPEC.model_dump() | {"bands": 0}])
def test_a_damaged_stored_frontend_is_a_validation_error(value):
    with pytest.raises(ValidationError):
        TypeAdapter(StoredFrontend).validate_python(value)


def test_a_frontend_is_restored_from_json_and_from_a_pickle(frontend):
    adapter = TypeAdapter(StoredFrontend)
    restored = adapter.validate_json(adapter.dump_json(frontend))
    assert type(restored) is type(frontend)
    assert restored.model_dump() == frontend.model_dump()
    assert pickle.loads(pickle.dumps(frontend)) == frontend


def test_spectral_keys_match_the_default_config():
    config = yaml.safe_load((Path(__file__).parents[2] / "conf/train.yaml").read_bytes())
    assert config["feat"].keys() == SPECTRAL_KEYS


def test_the_interface_is_imported_without_torch():
    code = "import sys, mtlspeech.features.base, mtlspeech.features.frames; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
