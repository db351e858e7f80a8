"""The benchmarks' inputs: synthetic corpora and recordings, and tasks prepared from overrides."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

import hydra
import numpy as np
import soundfile
import soxr

from mtlspeech.cli.compose import read_config
from mtlspeech.cli.overrides import CONFIG_DIRECTORY, normalize_override
from mtlspeech.config import TrainConfig
from mtlspeech.corpora.audio import SAMPLE_RATE, read_audio
from mtlspeech.corpora.demo import write_iemocap, write_timit
from mtlspeech.corpora.readers.base import SYNTHETIC_MARK
from mtlspeech.corpora.readers.iemocap import CODES, NO_AGREEMENT, IemocapReader
from mtlspeech.tasks.data import Task
from mtlspeech.training.preparation import prepare_tasks
from mtlspeech.utils.console import split_overrides
from mtlspeech.utils.storage import build_directory_once

FOLDS = range(5)
EMOTIONS = ("angry", "happy", "neutral", "sad")
# These give approximately the published mean utterance durations, 3.1 s and 4.5 s.
TIMIT_SYLLABLES, IEMOCAP_SYLLABLES = 11, 17
IEMOCAP_TURN_COUNTS = {
    code: {**IemocapReader.label_counts, NO_AGREEMENT: 2507}[emotion]
    for code, emotion in CODES.items()
}


def prepare_job(overrides: Sequence[str]) -> tuple[TrainConfig, list[Task]]:
    """Return the config and the tasks of `mtlspeech train OVERRIDES`."""
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        composed = hydra.compose("train", list(map(normalize_override, overrides)))
        config, _ = read_config(composed, split_overrides(overrides))
    return config, prepare_tasks(config, {})


def get_real_overrides(data_directory: Path) -> list[str]:
    """Return the overrides that select the TIMIT sample and CREMA-D."""
    return [
        f"phoneme.root={data_directory / 'timit-sample'}",
        "emotion=cremad",
        f"emotion.root={data_directory / 'crema-d'}",
    ]


def get_synthetic_overrides(directory: Path) -> list[str]:
    """Return the overrides that select the corpora of `write_corpora` or `replicate_corpora`."""
    return [f"phoneme.root={directory / 'timit'}", f"emotion.root={directory / 'iemocap'}"]


def write_corpora(
    directory: Path,
    speaker_counts: Sequence[int] = (462, 50, 24, 94),
    turn_counts: Mapping[str, int] = IEMOCAP_TURN_COUNTS,
) -> None:
    """Write synthetic `timit` and `iemocap` unless they exist, by default at the real sizes.

    `speaker_counts` has TIMIT's training, development, core test and other test speakers.
    """
    build_directory_once(
        directory / "timit", lambda root: write_timit(root, *speaker_counts, TIMIT_SYLLABLES)
    )
    build_directory_once(
        directory / "iemocap", lambda root: write_iemocap(root, turn_counts, IEMOCAP_SYLLABLES)
    )


def replicate_corpora(source: Path, destination: Path, copy_count: int) -> None:
    """Write `copy_count` copies of each utterance in `source`, as hard links with new names."""
    for name, rename_ids in (("timit", _rename_sentences), ("iemocap", _rename_turns)):
        link_copies = partial(_link_copies, source / name, rename_ids, copy_count)
        build_directory_once(destination / name, link_copies)


def _link_copies(
    source: Path, rename_ids: Callable[[str, int], str], copy_count: int, destination: Path
) -> None:
    os.link(source / SYNTHETIC_MARK, destination / SYNTHETIC_MARK)
    for path, copy_index in product(sorted(source.glob("*/**/*.*")), range(copy_count)):
        copy_path = destination / rename_ids(path.relative_to(source).as_posix(), copy_index)
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".txt":  # IEMOCAP's labels contain the turn IDs
            copy_path.write_text(rename_ids(path.read_text("utf-8"), copy_index), "utf-8")
        else:
            os.link(path, copy_path)


def _rename_sentences(text: str, copy_index: int) -> str:
    return text.replace(".", f"R{copy_index}.")


def _rename_turns(text: str, copy_index: int) -> str:
    return re.sub(r"(impro|script)0", rf"\g<1>{copy_index}0", text)


def synthesize_speech(directory: Path) -> np.ndarray:
    """Return 20 concatenated sentences at `SAMPLE_RATE`. Their files stay in `directory`."""
    write_timit(directory / "speech", train=2, development=0, core=0)
    return np.concatenate([read_audio(path) for path in sorted(directory.glob("speech/**/*.WAV"))])


def write_long_recording(path: Path, speech: np.ndarray, seconds: int) -> Path:
    """Write `speech` in a loop, as 48 kHz stereo."""
    truncated = speech[: len(speech) // SAMPLE_RATE * SAMPLE_RATE]
    blocks = soxr.resample(truncated, SAMPLE_RATE, 48_000).reshape(-1, 48_000)
    with soundfile.SoundFile(path, "w", 48_000, channels=2) as file:
        for block in islice(cycle(blocks), seconds):
            file.write(np.stack([block, 0.5 * block], axis=1))
    return path


def write_clips(
    directory: Path, speech: np.ndarray, count: int, suffix: str = "wav", rate: int = SAMPLE_RATE
) -> Path:
    """Write clips of 1 to 5 s, and the manifest `DIRECTORY.csv` with arbitrary labels."""
    directory.mkdir()
    generator, rows = np.random.default_rng(0), ["path,speaker,label"]
    speech = soxr.resample(speech, SAMPLE_RATE, rate)
    for index, length in enumerate(generator.integers(rate, 5 * rate, count)):
        start, name = generator.integers(len(speech) - length), f"{index}.{suffix}"
        soundfile.write(directory / name, speech[start : start + length], rate)
        rows.append(f"{directory.name}/{name},s{index % 10},{EMOTIONS[index % len(EMOTIONS)]}")
    directory.with_suffix(".csv").write_text("\n".join(rows), "utf-8")
    return directory
