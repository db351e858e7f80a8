import unicodedata
from dataclasses import replace

import numpy as np
import pytest

from mtlspeech.corpora.corpus import check_classes
from mtlspeech.corpora.readers import manifest
from mtlspeech.corpora.readers.manifest import ManifestReader
from mtlspeech.errors import InputError
from tests.helpers import generate_noise, write_audio, write_text

MANIFEST = "path,speaker,label,start,end\nwav/a.wav,007,sad,0.25,0.5\nwav/b c.wav,José,happy,,\n"


@pytest.fixture
def read_manifest(tmp_path):
    for name in ("a", "b c", "d"):
        write_audio(tmp_path / "wav" / f"{name}.wav", generate_noise(1))

    def read_manifest(text, file_encoding="utf-8", skip_faulty=False, **settings):
        (tmp_path / "m.csv").write_bytes(text.encode(file_encoding))
        return ManifestReader(root=tmp_path / "m.csv", **settings).read(skip_faulty)

    return read_manifest


def test_paths_are_relative_to_the_manifest_and_ids_are_strings(read_manifest, tmp_path):
    assert [
        (u.audio, u.speaker, u.label, u.span, u.duration)
        for u in read_manifest(MANIFEST).utterances
    ] == [
        (tmp_path / "wav/a.wav", "007", "sad", (0.25, 0.5), 0.25),
        (tmp_path / "wav/b c.wav", "José", "happy", None, 1),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MANIFEST.replace("\n", "\r\n"),
        MANIFEST.replace("\n", "\r"),
        MANIFEST.replace(",", "\t"),
        "sep=;\n" + MANIFEST.replace(",", ";").replace("0.", "0,"),
        "My clips, 2026,,,\n,,,,\n" + MANIFEST.replace("\n", "\n\n") + ",,,,\n",
        MANIFEST.replace(",", " , ").replace("path", "Path").replace("label", "LABEL"),
        MANIFEST.replace("wav/", ".\\wav\\").replace(",,", ",NA,NA"),
        MANIFEST.replace(",,\n", "").replace("sad", '"sad"'),
        MANIFEST.replace("0.5\n", "0.5\npath,speaker,label,start,end\n"),
        unicodedata.normalize("NFD", MANIFEST),
    ],
)
def test_formatting_variants_give_equal_utterances(read_manifest, text):
    assert read_manifest(text).utterances == read_manifest(MANIFEST).utterances


def test_columns_labels_and_encoding_settings(read_manifest):
    text = "파일,화자,감정,성별\nwav/a.wav,민수,1,남\nwav/b c.wav,지영,2,여\nwav/d.wav,지영,9,여\n"
    columns = {"path": "파일", "speaker": "화자", "label": "감정", "group": "성별"}
    settings = {"columns": columns, "labels": {1: "슬픔", 2: "기쁨", 9: None}}
    corpus = read_manifest(text, "cp949", encoding="cp949", **settings)
    assert [(u.speaker, u.label, u.group) for u in corpus.utterances] == [
        ("민수", "슬픔", "남"),
        ("지영", "기쁨", "여"),
    ]
    assert corpus.left_out == {"labelled 9": 1}
    with pytest.raises(InputError, match=r"m\.csv: not utf-8 text.*encoding"):
        read_manifest(text, "cp949", **settings)


@pytest.mark.parametrize(("disk_form", "manifest_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_paths_match_across_unicode_normalization_forms(tmp_path, disk_form, manifest_form):
    directory = tmp_path / unicodedata.normalize(disk_form, "자료")
    audio = write_audio(directory / unicodedata.normalize(disk_form, "민수/안녕.wav"))
    write_text(
        directory / "m.csv",
        unicodedata.normalize(manifest_form, "path,speaker,label\n민수/안녕.wav,a,b"),
    )
    root = tmp_path / unicodedata.normalize(manifest_form, "자료/m.csv")
    assert ManifestReader(root=root).read().utterances[0].audio == audio


CAUSE_BY_ROW = {
    "wav/a.wav,ann,sad,train,,": None,
    "./wav/a.wav,ann,sad,train,,": "line 3: duplicate id wav/a.wav; line 2 has it too",
    "wav/gone.wav,ann,sad,,,": "gone.wav: No such file",
    "wav/lfs.wav,ann,sad,,,": "lfs.wav: a Git LFS pointer",
    "wav/a.wav,,sad,,0,1": "line 6: has no speaker",
    "wav/a.wav,ann,#N/A,,0,1": "line 7: has no label, only '#N/A'",
    "wav/a.wav,ann,sad,,0.5,9": "lasts 1.00 s, but the span is from 0.5 to 9 s",
    "wav/a.wav,ann,sad,,0.5,0.5": "line 9: the span from 0.5 to 0.5 is empty",
    "wav/a.wav,ann,sad,,0:01,1": "line 10: '0:01' is not a time in seconds",
    'wav/a.wav,ann,sad,,"1,250",2': "line 11: the comma in '1,250' may mark",
    "wav/a.wav,ann,sad,eval,0,1": "line 12: the split 'eval' should be",
    "wav/a.wav,ann,sad,tired,,0,1": "line 13: has more cells than the header",
    "wav/a.wav,ann,sad,,,0.5": "line 14: has only one of start and end",
    "wav/b c.wav,bob,sad,Dev,,": None,
    "wav/d.wav,bob,sad,test,,": "speaker bob is in the test and validation splits",
}


def test_faulty_rows_are_all_reported_or_skipped(read_manifest, tmp_path):
    write_text(tmp_path / "wav/lfs.wav", "version https://git-lfs.github.com/spec/v1\n")
    text = "\n".join(["path,speaker,label,split,start,end", *CAUSE_BY_ROW])
    with pytest.raises(InputError) as error:
        read_manifest(text)
    lines = str(error.value).splitlines()
    for line, cause in zip(lines, filter(None, CAUSE_BY_ROW.values()), strict=True):
        assert line.startswith(str(tmp_path / "m.csv"))
        assert cause in line
    corpus = read_manifest(text, skip_faulty=True)
    assert (len(corpus.utterances), corpus.left_out) == (1, {"faulty": len(CAUSE_BY_ROW) - 1})


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        ("", {}, "no column 'path'"),
        ("path,speaker,label\n", {}, "no csv utterances"),
        ("file,speaker,label\n", {}, r"\(it has file, speaker, label\); set columns.path"),
        (MANIFEST, {"columns": {"split": "set"}}, "no column 'set'"),
        (MANIFEST.replace("start", "Label"), {}, "has 2 columns named 'label'"),
        (MANIFEST.replace("sad", '"sad'), {}, "line 2: a quotation mark is out of place"),
        (MANIFEST.replace("007", "josé"), {}, "speakers 'josé' and 'José' differ only in case"),
        (MANIFEST.replace("sad", "Happy"), {}, "labels 'Happy' and 'happy' differ only in case"),
    ],
)
def test_ambiguous_manifest_is_rejected(read_manifest, text, settings, cause):
    with pytest.raises(InputError, match=rf"m\.csv.*{cause}"):
        check_classes(read_manifest(text, **settings))


def test_size_limits_are_enforced(read_manifest, tmp_path):
    with pytest.raises(InputError, match="more rows than the limit of 1,000,000"):
        read_manifest(MANIFEST + "a,b,c\n" * 1_000_000)
    write_audio(tmp_path / "wav/b c.wav", np.zeros(4 * 3600 * 10), rate=10)
    with pytest.raises(InputError, match=r"lasts 4\.0 hours; the limit is 3"):
        read_manifest(MANIFEST)
    assert read_manifest(MANIFEST.replace(",,", ",14000,14400.1")).utterances[1].span == (
        14_000,
        14_400,
    )
    with (tmp_path / "m.csv").open("wb") as file:
        file.truncate(300_000_000)
    with pytest.raises(InputError, match="has 300 MB; the limit is 256"):
        ManifestReader(root=tmp_path / "m.csv").read()


@pytest.mark.parametrize("text", ["=SUM(A1)", "@", "-1", "'=quoted", "'tis", 'a,"b"\nc'])
def test_written_cells_are_escaped_and_round_trip(read_manifest, tmp_path, text):
    utterance = replace(read_manifest(MANIFEST).utterances[0], speaker=text, label=text)
    with (tmp_path / "out.csv").open("w", encoding="utf-8", newline="") as file:
        manifest.write_manifest(file, [utterance])
    written = (tmp_path / "out.csv").read_text(encoding="utf-8")
    assert not any(f",{sign}" in written for sign in "=@-+")
    assert ManifestReader(root=tmp_path / "out.csv").read().utterances == (utterance,)


def test_other_columns_become_annotations(read_manifest):
    text = "Age,path,speaker,mood,label,,Text\n23,wav/a.wav,a,sad,x,y,NA\n,wav/d.wav,b,sad\n"
    corpus = read_manifest(text, columns={"label": "mood"})
    assert [u.annotations for u in corpus.utterances] == [
        {"age": "23", "label": "x", "text": "NA"},
        {"age": "", "label": "", "text": ""},
    ]
    assert len(set(corpus.utterances)) == 2
    first, second = read_manifest(MANIFEST).utterances
    assert first.annotations == {}
    assert first.annotations is second.annotations
