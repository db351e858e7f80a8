"""Seeded synthetic corpora: two in the layouts of TIMIT and IEMOCAP, and one of vowels."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import soundfile

from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.corpora.readers.base import SYNTHETIC_MARK
from mtlspeech.corpora.readers.timit import CORE_TEST_SPEAKERS, DEVELOPMENT_SPEAKERS
from mtlspeech.corpora.synthesis import (
    ANGRY,
    HAPPY,
    KOREAN_VOWELS,
    NEUTRAL,
    PHONES,
    SAD,
    sample_sentence,
    sample_style,
    sample_voice,
    synthesize_speech,
)
from mtlspeech.utils.console import iterate_with_progress
from mtlspeech.utils.storage import build_directory_once

DEMO_VERSION = 1  # increment when this module or `synthesis` changes the files that are written
VOWEL_MANIFEST = "vowels.csv"
SENTENCES = ("SA1", "SA2", "SI501", "SI1131", "SI1761", "SX11", "SX101", "SX191", "SX281", "SX371")
STYLES = {"ang": ANGRY, "exc": HAPPY, "hap": HAPPY, "sad": SAD}
TURN_COUNTS = {"ang": 120, "exc": 60, "hap": 60, "neu": 120, "sad": 120, "fru": 10, "xxx": 10}
SESSION_COUNT = 5
DIALOGUES = ("F_impro01", "M_impro01", "F_script01_1", "M_script01_1b")


def get_demo_root(cache_directory: Path, corpus_name: str) -> Path:
    """Return the directory of the demo corpus `timit`, `iemocap` or `vowels`."""
    return cache_directory / "demo" / f"v{DEMO_VERSION}" / corpus_name


def write_demo(cache_directory: Path, *corpus_names: str) -> None:
    """Synthesize each of the named corpora that is not yet in the cache."""
    writers: dict[str, Callable[[Path], None]] = {
        "timit": write_timit,
        "iemocap": write_iemocap,
        "vowels": write_vowels,
    }
    for name in corpus_names:
        build_directory_once(get_demo_root(cache_directory, name), writers[name])


def write_timit(
    root: Path,
    train: int = 12,
    development: int = 4,
    core: int = 5,
    other_test: int = 0,
    syllables: int = 8,
) -> None:
    """Write ten sentences per speaker, as NIST SPHERE and .PHN files.

    `train` to `other_test` are the subsets' speaker counts; `syllables` is the sentence length.
    """
    rng = np.random.default_rng(0)
    names = ("".join(letters) for letters in product(ascii_lowercase, repeat=3))
    speakers = [("TRAIN", f"{'fm'[index % 2]}{next(names)}9") for index in range(train)]
    held_out = DEVELOPMENT_SPEAKERS[:development] + CORE_TEST_SPEAKERS[:core]
    speakers += [("TEST", speaker) for speaker in held_out]
    speakers += [("TEST", f"{'fm'[index % 2]}{next(names)}9") for index in range(other_test)]
    _write_synthetic_mark(root)
    progress = iterate_with_progress(speakers, len(speakers), "synthesising phones")
    for index, (subset, speaker) in enumerate(progress):
        directory = root / subset / f"DR{index % 8 + 1}" / speaker.upper()
        directory.mkdir(parents=True)
        voice = sample_voice(speaker[0], rng)
        for name in SENTENCES:
            sentence = sample_sentence(syllables, rng)
            phones = [PHONES[phone_name] for phone_name in sentence]
            samples, ends = synthesize_speech(phones, voice, sample_style(NEUTRAL, rng), rng)
            soundfile.write(directory / f"{name}.WAV", samples, SAMPLE_RATE, format="NIST")
            rows = zip([0, *ends[:-1]], ends, sentence, strict=True)
            _write_lines(directory / f"{name}.PHN", [" ".join(map(str, row)) for row in rows])


def write_iemocap(root: Path, turns: Mapping[str, int] = TURN_COUNTS, syllables: int = 6) -> None:
    """Write `turns[code]` turns of each emotion code, over ten actors in five sessions."""
    rng = np.random.default_rng(1)
    actors = list(product(range(1, SESSION_COUNT + 1), "FM"))
    voices = [sample_voice(sex, rng) for _, sex in actors]
    codes = [code for code, count in turns.items() for _ in range(count)]
    label_lines: dict[Path, list[str]] = defaultdict(list)
    end_times: dict[str, float] = defaultdict(float)
    _write_synthetic_mark(root)
    for index, code in enumerate(iterate_with_progress(codes, len(codes), "synthesising emotions")):
        turn_index, actor_index = divmod(index, len(actors))
        session, sex = actors[actor_index]
        dialogue = f"Ses{session:02}{DIALOGUES[turn_index % len(DIALOGUES)]}"
        turn = f"{dialogue}_{sex}{turn_index // len(DIALOGUES):03}"
        style = sample_style(STYLES.get(code, NEUTRAL), rng)
        phones = [PHONES[name] for name in sample_sentence(syllables, rng)]
        samples, _ = synthesize_speech(phones, voices[actor_index], style, rng)

        directory = root / f"Session{session}"
        audio_path = directory / "sentences" / "wav" / dialogue / f"{turn}.wav"
        audio_path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(audio_path, samples, SAMPLE_RATE)
        start = end_times[dialogue]
        end = end_times[dialogue] = start + len(samples) / SAMPLE_RATE
        label_lines[directory / "dialog" / "EmoEvaluation" / f"{dialogue}.txt"].append(
            f"[{start:.4f} - {end:.4f}]\t{turn}\t{code}\t[3.0000, 3.0000, 3.0000]\n"
        )
    for path, lines in label_lines.items():
        _write_lines(path, ["% [START_TIME - END_TIME] TURN_NAME EMOTION [V, A, D]\n", *lines])


def write_vowels(root: Path, speakers: int = 15, repeats: int = 2) -> None:
    """Write each vowel after /h/, `repeats` times for `speakers` men, women and children each.

    The manifest has no spans.
    """
    rng = np.random.default_rng(2)
    voice_types = {"men": "M", "women": "F", "children": "C"}
    items = list(product(voice_types.items(), range(speakers)))
    rows = ["path,corpus,speaker,group,label"]
    _write_synthetic_mark(root)
    progress = iterate_with_progress(items, len(items), "synthesising vowels")
    for (group, voice_type), index in progress:
        voice, speaker = sample_voice(voice_type, rng), f"{voice_type.lower()}{index:02}"
        for (label, vowel), repeat in product(KOREAN_VOWELS.items(), range(repeats)):
            phones = [PHONES["h#"], PHONES["hh"], vowel, PHONES["h#"]]
            samples, _ = synthesize_speech(phones, voice, sample_style(NEUTRAL, rng), rng)
            file_name = f"{speaker}-{label}-{repeat}.wav"
            soundfile.write(root / file_name, samples, SAMPLE_RATE)
            rows.append(f"{file_name},synthetic,{speaker},{group},{label}")
    _write_lines(root / VOWEL_MANIFEST, rows)


def _write_synthetic_mark(root: Path) -> None:
    note = "Synthetic speech made by mtlspeech. It holds nothing of the corpus that it imitates."
    _write_lines(root / SYNTHETIC_MARK, [note])


def _write_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
