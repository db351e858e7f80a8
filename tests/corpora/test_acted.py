from collections import Counter

import pytest

from mtlspeech.corpora.readers.acted import CremaDReader, EmoDbReader, RavdessReader
from mtlspeech.errors import InputError
from tests.helpers import generate_noise, write_audio, write_text


def test_cremad_file_name_gives_speaker_and_label(tmp_path):
    for name in ("1001_IEO_ANG_HI.wav", "1003_DFA_HAP_XX.flac", "1040_ITH_SAD_X.wav"):
        write_audio(tmp_path / "AudioWAV" / name)
    write_audio(tmp_path / "AudioWAV/1001_DFA_FEA_XX.wav")
    corpus = CremaDReader(root=tmp_path).read()
    assert [(u.speaker, u.label) for u in corpus.utterances] == [
        ("1001", "angry"),
        ("1003", "happy"),
        ("1040", "sad"),
    ]
    assert corpus.left_out == {"labelled fearful": 1}


def test_real_cremad_label_counts(real_speech):
    utterances = CremaDReader(root=real_speech / "crema-d").read().utterances
    names = (real_speech / "crema-d" / "AudioWAV").iterdir()
    on_disk = Counter(path.name.split("_")[2] for path in names)
    assert Counter(u.label[:3].upper() for u in utterances) == {
        code: on_disk[code] for code in ("ANG", "HAP", "NEU", "SAD")
    }


def test_cremad_prefers_wav_and_reads_demographics(tmp_path):
    wav = write_audio(tmp_path / "AudioWAV/1002_DFA_ANG_XX.wav")
    write_text(tmp_path / "AudioMP3/1002_DFA_ANG_XX.mp3", "version https://git-lfs")
    write_text(tmp_path / "VideoDemographics.csv", '"ActorID","Age","Sex"\r\n1002,21,"Female"\r\n')
    (utterance,) = CremaDReader(root=tmp_path).read().utterances
    assert (utterance.audio, utterance.group) == (wav, "female")


def test_emodb_codes_map_to_labels(tmp_path):
    for name in ("03a01Fa", "08B10AC", "10a02ta", "16a04Wb"):
        write_audio(tmp_path / "wav_corpus" / f"{name}.wav")
    corpus = EmoDbReader(root=tmp_path, classes="all").read()
    assert [(u.id, u.speaker, u.group, u.label) for u in corpus.utterances] == [
        ("03a01Fa", "03", "male", "happy"),
        ("08b10Ac", "08", "female", "fearful"),
        ("10a02Ta", "10", "male", "sad"),
        ("16a04Wb", "16", "female", "angry"),
    ]
    assert corpus.partial
    assert EmoDbReader(root=tmp_path).read().classes == ("angry", "happy", "sad")


def test_real_emodb_has_the_published_counts(real_speech):
    corpus = EmoDbReader(root=real_speech / "emodb").read()
    labels = Counter(utterance.label for utterance in corpus.utterances)
    assert labels == {"angry": 127, "happy": 71, "neutral": 79, "sad": 62}
    assert not corpus.partial


def test_ravdess_excludes_duplicates_and_song(tmp_path):
    for directory in ("Actor_02", "audio_speech_actors_01-24/Actor_02"):
        write_audio(tmp_path / directory / "03-01-05-01-01-01-02.wav")
    write_audio(tmp_path / "Actor_02/03-02-05-01-01-01-02.wav")
    corpus = RavdessReader(root=tmp_path).read()
    assert [(u.speaker, u.group, u.label) for u in corpus.utterances] == [("02", "female", "angry")]
    assert corpus.left_out.total() == 2


def test_different_files_with_one_id_are_a_fault(tmp_path):
    for seed in range(2):
        write_audio(tmp_path / str(seed) / "03-01-05-01-01-01-02.wav", generate_noise(0.3, seed))
    with pytest.raises(InputError, match="duplicate id 03-01-05-01-01-01-02"):
        RavdessReader(root=tmp_path).read()


def test_real_ravdess_with_renamed_label(real_speech):
    corpus = RavdessReader(root=real_speech / "ravdess-few", labels={"calm": "neutral"}).read()
    assert [u.label for u in corpus.utterances] == ["neutral", "neutral", "happy", "angry"]


def test_missing_class_is_reported(tmp_path):
    write_audio(tmp_path / "03a01Fa.wav")
    write_audio(tmp_path / "03a01La.wav")
    with pytest.raises(InputError, match=r"class 'boredom' .*1 labelled bored"):
        EmoDbReader(root=tmp_path, classes=["happy", "boredom"]).read()


def test_renamed_label_is_kept_and_unknown_label_is_rejected(tmp_path):
    write_audio(tmp_path / "03a01Fa.wav")
    write_audio(tmp_path / "03a01Wa.wav")
    assert EmoDbReader(root=tmp_path, labels={"angry": "anger"}).read().classes == (
        "anger",
        "happy",
    )
    with pytest.raises(InputError, match="renames nothing; the labels are angry happy"):
        EmoDbReader(root=tmp_path, labels={"W": "anger"}).read()
