import sys

import pytest

from mtlspeech.corpora import readers
from tests.helpers import run_command, write_audio, write_text

READER_SOURCE = """
from mtlspeech.corpora.corpus import Utterance
from mtlspeech.corpora.readers.base import Reader


class DigitsReader(Reader, frozen=True):
    name = "digits"
    expected_files = "files such as 7_ann.wav"

    separator: str = "_"

    @property
    def level(self):
        return "utterance"

    def collect_utterances(self, collector):
        for path in self.root.glob("*.wav"):
            label, speaker = path.stem.split(self.separator)
            collector.add_utterance(Utterance(self.name, path.stem, path, speaker, label))
"""


@pytest.fixture
def _digits_module(tmp_path, monkeypatch):
    path = write_text(tmp_path / "readers/digits.py", READER_SOURCE)
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(path.parent)])
    readers.get_readers.cache_clear()
    yield
    readers.get_readers.cache_clear()
    del sys.modules[f"{readers.__name__}.digits"], readers.digits


def test_built_in_readers():
    expected = "cremad csv emodb festival hillenbrand iemocap ravdess textgrid timit"
    assert set(expected.split()) <= readers.get_readers().keys()


@pytest.mark.usefixtures("_digits_module")
def test_new_module_registers_its_reader(tmp_path):
    for stem in ("7-ann", "8-bob", "7-cy"):
        write_audio(tmp_path / f"{stem}.wav")
    assert "digits       labels classes separator" in run_command("describe", "--help").out
    result = run_command("describe", "digits", tmp_path, "separator=-")
    assert "Speakers: ann, bob, cy" in result.out
