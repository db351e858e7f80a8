import numpy as np
import soundfile

from mtlspeech.corpora import demo
from mtlspeech.corpora.audio import read_audio
from mtlspeech.corpora.demo import write_timit
from mtlspeech.corpora.readers.iemocap import IemocapReader
from mtlspeech.corpora.readers.timit import TimitReader


def test_demo_timit_is_deterministic_and_in_sphere_format(tmp_path, tiny_timit):
    write_timit(tmp_path, train=2, development=1, core=1, syllables=2)
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("S[AIX]*.*")]
    assert len(files) == 80
    assert all((tmp_path / f).read_bytes() == (tiny_timit / f).read_bytes() for f in files)
    assert soundfile.info(next(tmp_path.rglob("*.WAV"))).format == "NIST"


def test_demo_corpora_are_synthetic_under_any_root(tiny_timit, tiny_iemocap):
    assert TimitReader(root=tiny_timit).read().synthetic
    assert IemocapReader(root=tiny_iemocap).read().synthetic
    assert TimitReader(root=tiny_timit / "TRAIN").read().synthetic
    assert TimitReader(root=tiny_timit.parent).read().synthetic


def test_anger_is_louder_and_faster_than_sadness(tiny_iemocap):
    utterances = IemocapReader(root=tiny_iemocap).read().utterances
    angry, sad = (
        [read_audio(u.audio) for u in utterances if u.label == label] for label in ("angry", "sad")
    )
    assert np.concatenate(angry).std() > 2 * np.concatenate(sad).std()
    assert sum(map(len, angry)) < 0.8 * sum(map(len, sad))


def test_demo_is_rewritten_only_for_a_new_version(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(demo, "write_vowels", calls.append)
    for _ in range(2):
        demo.write_demo(tmp_path, "vowels")
    assert len(calls) == 1
    monkeypatch.setattr(demo, "DEMO_VERSION", demo.DEMO_VERSION + 1)
    demo.write_demo(tmp_path, "vowels")
    assert len(calls) == 2
