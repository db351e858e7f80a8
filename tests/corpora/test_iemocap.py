import pytest

from mtlspeech.corpora.readers.iemocap import IemocapReader
from mtlspeech.errors import InputError
from tests.helpers import write_audio, write_text

TURNS = {
    "Ses01F_impro01_F000": "neu",
    "Ses01F_impro01_M003": "ang",
    "Ses03M_impro05a_F012": "exc",
    "Ses05M_script01_1b_F001": "sad",
    "Ses05M_script01_1b_M001": "hap",
    "Ses05M_script01_1b_M002": "xxx",
}


@pytest.fixture
def root(tmp_path):
    texts = {}
    for turn, code in TURNS.items():
        dialogue, session = turn.rpartition("_")[0], tmp_path / f"Session{turn[4]}"
        write_audio(session / "sentences/wav" / dialogue / f"{turn}.wav")
        path = session / "dialog/EmoEvaluation" / f"{dialogue}.txt"
        texts.setdefault(
            path, ["% [START_TIME - END_TIME] TURN_NAME EMOTION [V, A, D]\n\n"]
        ).append(
            f"[1.0000 - 1.3000]\t{turn}\t{code}\t[2.0000, 2.5000, 2.0000]\n"
            "C-E1:\tSadness;\t(quiet)\nA-E3:\tval 2; act 2; dom  2;\t()\n\n"
        )
    for path, blocks in texts.items():
        write_text(path, "".join(blocks))
        write_text(path.parent / "Categorical" / path.name, "a rater's own notes")
    return tmp_path


def test_speaker_is_the_session_and_the_sex_in_the_last_field(root):
    corpus = IemocapReader(root=root).read()
    assert [(u.session, u.speaker, u.label) for u in corpus.utterances] == [
        ("Ses01", "Ses01F", "neutral"),
        ("Ses01", "Ses01M", "angry"),
        ("Ses03", "Ses03F", "happy"),
        ("Ses05", "Ses05F", "sad"),
        ("Ses05", "Ses05M", "happy"),
    ]
    assert corpus.left_out == {"labelled no agreement": 1}


@pytest.mark.parametrize(
    ("settings", "labels", "published"),
    [
        ({}, "neutral angry happy sad happy", 5531),
        ({"merge_excited": False}, "neutral angry sad happy", 4490),
        ({"improvised_only": True}, "neutral angry happy", 2943),
        ({"improvised_only": True, "merge_excited": False}, "neutral angry", 2280),
        ({"classes": ["excited", "happy"]}, "excited happy", 1636),
        ({"classes": "all", "merge_excited": False}, "neutral angry excited sad happy", 7532),
    ],
)
def test_settings_select_turns_and_published_counts(root, settings, labels, published):
    corpus = IemocapReader(root=root, **settings).read()
    assert [utterance.label for utterance in corpus.utterances] == labels.split()
    assert sum(count.published for count in corpus.counts.values()) == published


def test_missing_audio_and_malformed_labels_are_reported(root):
    next(root.rglob("*M003.wav")).unlink()
    write_text(root / "Session3/dialog/EmoEvaluation/Ses03M_impro05a.txt", "%\n\n[1.0 - 1.3]\tSes")
    with pytest.raises(InputError, match=r"(?s)no audio file \w+M003.*05a\.txt, line 3: expected"):
        IemocapReader(root=root).read()
