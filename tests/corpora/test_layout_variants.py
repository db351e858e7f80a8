"""The layout variants of TIMIT and IEMOCAP give the same utterances as the original layout."""

import shutil

import pytest
import soundfile

from mtlspeech.corpora.audio import read_audio
from mtlspeech.corpora.readers.iemocap import IemocapReader
from mtlspeech.corpora.readers.timit import TimitReader
from tests.helpers import write_audio, write_text


def convert_to_riff(source, target):
    write_audio(target, soundfile.read(source, dtype="int16")[0], format="WAV")


def lowercase_names(root):
    for path in sorted(root.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.lower()))


def nest_directories(root):
    children = list(root.iterdir())
    (nested_root := root / "test/data/lisa/data/timit/raw/TIMIT").mkdir(parents=True)
    for path in children:
        path.rename(nested_root / path.name)


def duplicate_tree(root):
    shutil.copytree(root, root.parent / "duplicate")
    (root.parent / "duplicate").rename(root / "duplicate")


def add_kaggle_files(root):
    for path in list(root.rglob("*.WAV")):
        convert_to_riff(path, path.with_name(f"{path.name}.wav"))
    write_text(root / "train_data.csv", "index,filename\n,\n")


def keep_only_riff(root):
    add_kaggle_files(root)
    for path in root.rglob("*.WAV"):
        path.unlink()


def mix_containers(root):
    for path in sorted(root.rglob("*.WAV"))[::3]:
        convert_to_riff(path, path)


def add_macos_metadata(root):
    for path in [path for path in root.rglob("*") if path.is_file()]:
        for directory in (path.parent, root / "__MACOSX" / path.parent.relative_to(root)):
            write_text(directory / f"._{path.name}", "\0\x05\x16\x07")
        write_text(path.with_name(".DS_Store"), "\0")


def add_bom_and_crlf(root):
    for path in [*root.rglob("*.PHN"), *root.rglob("Ses*.txt")]:
        write_text(path, "\ufeff" + path.read_text(encoding="utf-8").replace("\n", " \r\n"))


def add_dialogue_audio(root):
    for directory in list(root.glob("Session*/sentences/wav/*")):
        write_audio(directory.parents[2] / "dialog/wav" / f"{directory.name}.wav")
        write_text(directory / f"{directory.name}_F000.pk", "peaks")


def read_contents(corpus):
    return [
        (u.id, u.speaker, u.label, u.segments, u.session, u.split, read_audio(u.audio).tobytes())
        for u in corpus.utterances
    ]


COMMON_TRANSFORMS = [
    lowercase_names,
    nest_directories,
    duplicate_tree,
    add_macos_metadata,
    add_bom_and_crlf,
]


@pytest.mark.parametrize(
    "transform", [*COMMON_TRANSFORMS, add_kaggle_files, keep_only_riff, mix_containers]
)
def test_timit_variant_equals_the_original(tiny_timit, tmp_path, transform):
    transform(root := shutil.copytree(tiny_timit, tmp_path / "train"))
    assert read_contents(TimitReader(root=root).read()) == read_contents(
        TimitReader(root=tiny_timit).read()
    )


@pytest.mark.parametrize("transform", [*COMMON_TRANSFORMS, add_dialogue_audio])
def test_iemocap_variant_equals_the_original(tiny_iemocap, tmp_path, transform):
    transform(root := shutil.copytree(tiny_iemocap, tmp_path / "copy"))
    assert read_contents(IemocapReader(root=root).read()) == read_contents(
        IemocapReader(root=tiny_iemocap).read()
    )
