import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from mtlspeech.corpora.audio import read_audio
from mtlspeech.corpora.demo import write_iemocap, write_timit
from tests.helpers import train_successfully

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTLSPEECH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TIMIT_ROOT", raising=False)
        patch.delenv("IEMOCAP_ROOT", raising=False)
        yield


@pytest.fixture(scope="session")
def real_speech():
    directory = os.environ.get("MTLSPEECH_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("MTLSPEECH_TEST_DATA does not name a directory of real speech")
    return Path(directory)


@pytest.fixture(scope="session")
def tiny_timit(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny") / "TIMIT"
    write_timit(root, train=2, development=1, core=1, syllables=2)
    return root


@pytest.fixture(scope="session")
def tiny_iemocap(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny") / "IEMOCAP"
    turns = dict.fromkeys(("ang", "exc", "hap", "neu", "sad", "fru"), 10)
    write_iemocap(root, turns, syllables=2)
    return root


@pytest.fixture(scope="session")
def speech(tiny_iemocap):
    """The samples of all of `tiny_iemocap`, concatenated."""
    return np.concatenate([read_audio(path) for path in sorted(tiny_iemocap.rglob("*.wav"))])


@pytest.fixture(scope="session")
def tiny(tiny_timit, tiny_iemocap):
    """Overrides for a job that takes about a second."""
    return {
        "phoneme.root": tiny_timit,
        "emotion.root": tiny_iemocap,
        "phoneme.batch_size": 64,
        "emotion.batch_size": 16,
        "net.hidden": "[24,16,16]",
        "min_epoch_batches": 2,
        "trainer.max_epochs": 2,
        "trainer.accelerator": "cpu",
    }


@pytest.fixture(scope="session")
def tiny_run(tiny, tmp_path_factory):
    """A finished run that has trained enough for its predictions to vary."""
    directory = tmp_path_factory.mktemp("run")
    train_successfully(
        directory, tiny | {"min_epoch_batches": 60, "dropout": 0.1, "learning_rate": 0.01}
    )
    return directory


@pytest.fixture(scope="session")
def whisper():
    """The name of the smallest Whisper model, if it can be downloaded."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name := "openai/whisper-tiny", "config.json")
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    return name


@pytest.fixture(scope="session")
def wav2vec2(tmp_path_factory):
    """The directory of a very small wav2vec 2.0 model with random weights."""
    transformers, directory = (
        pytest.importorskip("transformers"),
        tmp_path_factory.mktemp("encoder"),
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(num_hidden_layers=3, conv_dim=[16] * 7, **sizes)
    transformers.set_seed(0)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    return directory
