"""Property tests of the label parsers: they read generated files, and raise only `InputError`."""

from contextlib import suppress
from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtlspeech.corpora.readers import get_readers
from mtlspeech.corpora.readers.iemocap import CODES, read_turns
from mtlspeech.corpora.readers.timit import FOLDING, read_phones
from mtlspeech.errors import InputError
from tests.helpers import format_textgrid, write_audio, write_text

TURN = "Ses01F_impro01_M003"
SAMPLES = {
    "timit": ("a.PHN", "0 800 h#\n800 1600 q\n1600 4800 ao\n"),
    "iemocap": ("EmoEvaluation/a.txt", f"%\n\n[1.0 - 1.3]\t{TURN}\tang\t[2.0, 2.5, 2.0]\nC-E1:\n"),
    "festival": ("a.lab", "#\n0.1 125 pau\n0.3 125 a\n"),
    "textgrid": ("a.TextGrid", format_textgrid(phones=[(0, 0.1, ""), (0.1, 0.3, "AH0")])),
    "csv": ("a.csv", 'path,speaker,label,split,start,end\n"a.wav",ann,sad,train,0.1,0.2\n'),
    "csv, timed": (
        "a.csv",
        'path,speaker,segments\na.wav,ann,"[[0, 0.2, ""a""], [0.2, 0.3, null]]"',
    ),
}
INSERTIONS = st.binary(max_size=4) | st.sampled_from(
    [text.encode() for text in (*'\0\r\n\t",;.-/~#[]', "nan", "inf", "1e99", "9" * 300, "한", "٣")]
)
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), INSERTIONS), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def corpus_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("parsers")
    write_audio(root / "a.wav")
    write_audio(root / f"{TURN}.wav")
    return root


@st.composite
def generate_segments(draw, labels):
    """Generate contiguous segments, with times in samples."""
    items = draw(st.lists(st.tuples(st.integers(400, 9000), labels), min_size=1, max_size=20))
    boundaries = pairwise(accumulate((length for length, _ in items), initial=0))
    return [(start, end, label) for (start, end), (_, label) in zip(boundaries, items, strict=True)]


def convert_to_seconds(segments):
    return tuple((start / 16_000, end / 16_000, label) for start, end, label in segments)


PHONES = st.text("bdʃŋɛㅏ@:", min_size=1, max_size=3)
LINE_ENDINGS = st.sampled_from(["\n", "\r\n", " \n\n"])


@given(generate_segments(st.sampled_from(sorted(FOLDING))), LINE_ENDINGS)
def test_phn_parser(corpus_root, segments, line_ending):
    text = line_ending.join(f"{start} {end} {phone}" for start, end, phone in segments)
    folded = [(start, end, FOLDING[phone]) for start, end, phone in segments]
    assert read_phones(write_text(corpus_root / "a.PHN", text)) == convert_to_seconds(folded)


@given(generate_segments(PHONES), LINE_ENDINGS)
def test_lab_parser(corpus_root, segments, line_ending):
    text = line_ending.join(
        ["#", *(f"{end} 125 {phone}" for _, end, phone in convert_to_seconds(segments))]
    )
    actual = get_readers()["festival"](root=corpus_root).read_segments(
        write_text(corpus_root / "a.lab", text)
    )
    assert actual == convert_to_seconds(segments)


@given(generate_segments(PHONES), st.booleans())
def test_textgrid_parser(corpus_root, segments, short):
    path = write_text(
        corpus_root / "a.TextGrid", format_textgrid(short, phones=convert_to_seconds(segments))
    )
    assert get_readers()["textgrid"](root=corpus_root).read_segments(path) == convert_to_seconds(
        segments
    )


@given(
    st.from_regex(r"Ses0[1-5][FM]_(impro0[1-8]|script0[1-3]_[1-3])[ab]?", fullmatch=True),
    st.lists(st.tuples(st.sampled_from("FM"), st.sampled_from(sorted(CODES))), min_size=1),
    LINE_ENDINGS,
)
def test_emo_evaluation_parser(corpus_root, dialogue, items, line_ending):
    text = "".join(
        f"[1.0 - 2.0]\t{dialogue}_{letter}{n:03}\t{code}\t[2.0, 2.0, 2.0]{line_ending}"
        "C-E1: ([sic])\n"
        for n, (letter, code) in enumerate(items)
    )
    turns = read_turns(write_text(corpus_root / "turns.txt", text))
    assert [turn[1:] for turn in turns] == [(dialogue[:5], x, CODES[code]) for x, code in items]


@pytest.mark.parametrize("file_format", SAMPLES)
@given(edits=EDITS)
def test_corrupted_file_gives_valid_utterances_or_input_error(corpus_root, file_format, edits):
    name, text = SAMPLES[file_format]
    path = write_text(corpus_root / name, text)
    reader, root = (
        get_readers()[file_format.partition(",")[0]],
        path if name == "a.csv" else corpus_root,
    )
    assert len(reader(root=root).read().utterances) == 1

    content = text.encode()
    for position, removed_count, inserted in edits:
        offset = round(position * len(content))
        content = content[:offset] + inserted + content[offset + removed_count :]
    path.write_bytes(content)
    with suppress(InputError):
        for utterance in reader(root=root).read().utterances:
            assert utterance.label or utterance.segments
            assert 0 < utterance.duration <= 0.3
            assert all(0 <= start <= end < 1 for start, end, _ in utterance.segments)
