"""The `textgrid` and `festival` readers."""

import unicodedata

import pytest

from mtlspeech.corpora.readers.aligned import FestivalReader, TextGridReader
from mtlspeech.errors import InputError
from tests.helpers import format_textgrid, generate_noise, write_audio, write_text

PHONES = [
    (0, 0.05, ""),
    (0.05, 0.1, "HH"),
    (0.1, 0.15, "AH0"),
    (0.15, 0.2, "spn"),
    (0.2, 0.3, "sp"),
]
LAB = "separator ;\nnfields 1\n#\n0.1 125 pau\n  0.25\t26\tax\n0.3 125 ssil\n"


def write_recording(root, stem, phones=PHONES, audio_root=None):
    write_audio((audio_root or root) / f"{stem}.flac")
    return write_text(
        root / f"{stem}.TextGrid", format_textgrid(words=[(0, 0.3, "a")], phones=phones)
    )


def read_labels(root, **settings):
    (utterance,) = TextGridReader(root=root, **settings).read().utterances
    return [segment.label for segment in utterance.segments]


def test_arpabet_silence_and_spoken_noise_are_normalized(tmp_path):
    write_recording(tmp_path, "ann/a")
    assert read_labels(tmp_path) == ["sil", "hh", "ah", None, "sil"]
    assert read_labels(tmp_path, keep_stress=True)[2] == "ah0"
    assert read_labels(tmp_path, empty_is_silence=False)[0] is None
    assert read_labels(tmp_path, labels={"ah": "aa", "hh": None})[1:3] == [None, "aa"]
    assert read_labels(tmp_path, tier="Words") == ["a"]


@pytest.mark.parametrize(
    "phones", [["s", "S", "OY", "2"], ["ao1", "ao3", "ai1"], ["ɛ", "tʰ", "ㅏ"]]
)
def test_other_alphabets_keep_case_and_digits(tmp_path, phones):
    times = [0.3 * n / len(phones) for n in range(len(phones) + 1)]
    write_recording(tmp_path, "ann/a", list(zip(times, times[1:], phones, strict=False)))
    assert read_labels(tmp_path) == phones


def test_empty_final_interval_from_rounding_is_dropped(tmp_path):
    write_recording(tmp_path, "ann/a", [(0, 0.297, "a"), (0.297, 0.3, "")])
    assert read_labels(tmp_path) == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("short", [False, True])
def test_textgrid_formats_and_encodings(tmp_path, encoding, short):
    text = format_textgrid(short=short, phones=[(0, 0.1, "ɛ"), (0.1, 0.3, "t")]).replace(
        "\n", "\r\n"
    )
    write_recording(tmp_path, "ann/a").write_bytes(
        ("\ufeff" * encoding.endswith("be") + text).encode(encoding)
    )
    (utterance,) = TextGridReader(root=tmp_path).read().utterances
    assert utterance.segments == ((0, 0.1, "ɛ"), (0.1, 0.3, "t"))


@pytest.mark.parametrize("is_below_root", [True, False])
def test_separate_alignment_tree_pairs_by_speaker_and_name(tmp_path, is_below_root):
    for speaker in ("ann", "bob"):
        for take in ("001.a", "001.b"):
            write_recording(
                tmp_path / "aligned", f"{speaker}/{take}", audio_root=tmp_path / "speech"
            )
    write_audio(tmp_path / "speech/bob/002.wav")
    trees = {"root": tmp_path / "speech", "alignments": tmp_path / "aligned"}
    corpus = TextGridReader(**({"root": tmp_path} if is_below_root else trees)).read()
    assert [(u.speaker, u.audio.parent.name, u.audio.stem) for u in corpus.utterances] == [
        (speaker, speaker, take) for speaker in ("ann", "bob") for take in ("001.a", "001.b")
    ]
    assert corpus.left_out == {"audio without a label file": 1}


def test_nfd_and_nfc_file_names_are_paired(tmp_path):
    write_audio(tmp_path / unicodedata.normalize("NFD", "민수/안녕.wav"))
    write_text(tmp_path / "민수/안녕.TextGrid", format_textgrid(phones=PHONES))
    assert [u.speaker for u in TextGridReader(root=tmp_path).read().utterances] == ["민수"]


@pytest.mark.parametrize(
    ("stem", "rule", "speaker"),
    [
        ("dev-clean/84/121123/84-121123-0000", "auto", "84"),
        ("train/ann/a", "auto", "ann"),
        ("ann/monday/a", "parent_folder", "ann"),
        ("monday/ann/a", "folder", "ann"),
        ("ann/2020/monday/a", "top_folder", "ann"),
        ("all/p225_001", "prefix", "p225"),
        ("03a01Wa", 2, "03"),
    ],
)
def test_speaker_setting_selects_the_path_part(tmp_path, stem, rule, speaker):
    write_recording(tmp_path, stem)
    assert TextGridReader(root=tmp_path, speaker=rule).read().utterances[0].speaker == speaker


@pytest.mark.parametrize(
    "stems",
    [
        ["ann/monday/a", "bob/tuesday/a"],
        ["train/a", "dev/b", "test/c"],
        [f"{label}/{speaker}_1" for label in ("calm", "tense") for speaker in ("ann", "bob", "cy")],
    ],
)
def test_ambiguous_speaker_directories_are_rejected(tmp_path, stems):
    for stem in stems:
        write_recording(tmp_path, stem)
    with pytest.raises(InputError, match="speaker=auto is ambiguous; set speaker=folder for"):
        TextGridReader(root=tmp_path).read()


def test_session_directories_are_not_speakers(tmp_path):
    for stem in ("ann/ann_1/ann_1_a", "ann/ann_2/ann_2_a", "bob/bob_1/bob_1_a"):
        write_recording(tmp_path, stem)
    assert [u.speaker for u in TextGridReader(root=tmp_path).read().utterances] == [
        "ann",
        "ann",
        "bob",
    ]


def test_labels_are_not_paired_across_speakers(tmp_path):
    for stem in ("Cy/a", "ann/a"):
        write_text(tmp_path / "aligned" / f"{stem}.TextGrid", format_textgrid(phones=PHONES))
    for stem in ("cy/a", "bob/a"):
        write_audio(tmp_path / "speech" / f"{stem}.wav")
    corpus = TextGridReader(root=tmp_path).read(skip_faulty=True)
    assert [u.audio.parent.name for u in corpus.utterances] == ["cy"]
    assert "a.TextGrid: no audio file" in corpus.faults[0]


def test_all_faulty_textgrids_are_reported(tmp_path):
    write_recording(tmp_path, "a").write_text("ooBinaryFile")
    write_text(write_recording(tmp_path, "b"), format_textgrid(segments=PHONES))
    write_recording(tmp_path, "c", [(0, 9, "a")])
    write_recording(tmp_path, "d").with_suffix(".flac").unlink()
    write_recording(tmp_path, "e", [(0, 0.3, "")])
    write_audio(write_recording(tmp_path, "f").with_suffix(".flac"), generate_noise(1))
    write_text(tmp_path / "f.TextGrid", format_textgrid(True, phones=[*PHONES, (0.3, 1, "T")])[:-6])
    with pytest.raises(InputError) as error:
        TextGridReader(root=tmp_path).read()
    expected = [
        "a.TextGrid: not a complete TextGrid",
        "b.TextGrid: no interval tier 'phones' (it has 'segments')",
        "c.flac: lasts 0.30 s, but its labels end at 9.00 s",
        "d.TextGrid: no audio file",
        "e.TextGrid: the tier 'phones' has no labels",
        "f.TextGrid: truncated",
    ]
    for line, text in zip(str(error.value).splitlines(), expected, strict=True):
        assert text in line


def test_festival_segments_and_speakers(tmp_path):
    for voice in ("cmu_us_bdl_arctic", "cmu_us_slt_arctic"):
        write_text(tmp_path / voice / "lab/arctic_a0001.lab", LAB)
        write_audio(tmp_path / voice / "wav/arctic_a0001.wav")
    write_audio(tmp_path / "cmu_us_aew_arctic/wav/arctic_a0001.wav")
    utterances = FestivalReader(root=tmp_path).read().utterances
    assert [u.speaker for u in utterances] == ["cmu_us_bdl_arctic", "cmu_us_slt_arctic"]
    assert [u.audio.parents[1].name for u in utterances] == [u.speaker for u in utterances]
    assert utterances[0].segments == ((0, 0.1, "sil"), (0.1, 0.25, "ax"), (0.25, 0.3, "sil"))
    (utterance,) = FestivalReader(root=tmp_path / "cmu_us_slt_arctic").read().utterances
    assert utterance.speaker == "cmu_us_slt_arctic"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("the words that were said\n", "it has no `#` line"),
        ("#\n0.1 125 a\n0.2 b\n", "line 3: expected"),
        ("#\n0.2 125 a\n0.1 125 b\n", "line 3: the phone ends before it starts"),
        ("#\n", "has no phones"),
    ],
)
def test_faulty_lab_file_is_reported(tmp_path, text, cause):
    write_text(tmp_path / "a.lab", text)
    write_audio(tmp_path / "a.wav")
    with pytest.raises(InputError, match=rf"a\.lab.*{cause}"):
        FestivalReader(root=tmp_path).read()
