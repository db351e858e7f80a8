"""Feature extraction speed from audio files, in multiples of real time.

By default, `mspec` is compared with torchaudio, lhotse and librosa on the same number of cores.
Each implementation runs in a new process, and is timed after its imports and a warm-up. mtlspeech
also writes its cache. The baselines keep their features in memory, and get the better of one thread
per file and their own threading.

With `--encoder DEVICE`, the cache is filled by an encoder of whisper-small's size instead, with
random weights, at each matrix product precision.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import soundfile
import torch
from rich.table import Table
from torchaudio.functional import compute_deltas

from benchmarks.alternatives.paper import SAMPLE_RATE, Mspec, read_waveform
from benchmarks.inputs import synthesize_speech, write_clips, write_long_recording
from benchmarks.measurement import describe_hardware
from mtlspeech.corpora.audio import read_duration
from mtlspeech.corpora.corpus import Seconds, Utterance
from mtlspeech.features import encoders
from mtlspeech.features.cache import load_or_compute_features
from mtlspeech.features.frames import Resolution
from mtlspeech.features.pretrained import PretrainedFrontend
from mtlspeech.features.spectral import SpectralFrontend
from mtlspeech.utils.console import build_table, iterate_with_progress, stdout
from mtlspeech.utils.devices import resolve_device
from mtlspeech.utils.runtime import keep_freed_memory

MSPEC = SpectralFrontend(name="mspec", bands=42, window="hann", log_floor=1e-8, delta_frames=2)
PHONE_RESOLUTION = Resolution(window_ms=25, hop_ms=10)
EMOTION_RESOLUTION = Resolution(window_ms=100, hop_ms=40)
REPEAT_COUNT = 3
FileExtractor = Callable[[Path], object]


def build_torchaudio_extractor(resolution: Resolution) -> FileExtractor:
    mspec = Mspec(resolution.window_ms, resolution.hop_ms, compute_deltas)
    return lambda path: mspec(read_waveform(path))


def build_tuned_extractor(resolution: Resolution) -> FileExtractor:
    """Use torchaudio with two of mtlspeech's optimizations: sliced deltas and its allocator."""
    keep_freed_memory()
    mspec = Mspec(resolution.window_ms, resolution.hop_ms)
    return lambda path: mspec(read_waveform(path))


def build_lhotse_extractor(resolution: Resolution) -> FileExtractor:
    from lhotse import Fbank, FbankConfig

    window_seconds, hop_seconds = resolution.window / SAMPLE_RATE, resolution.hop / SAMPLE_RATE
    fbank = Fbank(FbankConfig(num_filters=42, frame_length=window_seconds, frame_shift=hop_seconds))

    def extract_features(path: Path) -> object:
        log_mel = torch.as_tensor(fbank.extract(read_waveform(path)[None], SAMPLE_RATE)).T
        deltas = compute_deltas(log_mel)
        return torch.cat([log_mel, deltas, compute_deltas(deltas)]).T

    return extract_features


def build_librosa_extractor(resolution: Resolution) -> FileExtractor:
    import librosa

    sizes = {"n_fft": resolution.fft_size, "win_length": resolution.window}
    filters = librosa.filters.mel(sr=SAMPLE_RATE, n_fft=resolution.fft_size, n_mels=42)

    def extract_features(path: Path) -> object:
        spectrum = librosa.stft(
            librosa.load(path, sr=SAMPLE_RATE)[0], hop_length=resolution.hop, **sizes
        )
        log_mel = np.log(np.maximum(filters @ abs(spectrum) ** 2, 1e-8))
        deltas = librosa.feature.delta(log_mel, width=5, mode="nearest")
        second_deltas = librosa.feature.delta(deltas, width=5, mode="nearest")
        return np.concatenate([log_mel, deltas, second_deltas]).T

    return extract_features


BASELINES = {
    "torchaudio": build_torchaudio_extractor,
    "lhotse": build_lhotse_extractor,
    "librosa": build_librosa_extractor,
    "tuned": build_tuned_extractor,
    "decoding\nonly": lambda resolution: read_waveform,
}


def measure_seconds(function: Callable[[], object], cache_directory: Path | None = None) -> Seconds:
    """Return the median wall time of `function`. `cache_directory` is deleted before each call."""
    durations = []
    for _ in range(REPEAT_COUNT):
        if cache_directory:
            shutil.rmtree(cache_directory, ignore_errors=True)
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return median(durations)


def build_utterances(paths: Sequence[Path]) -> list[Utterance]:
    """Return utterances with their durations, as a corpus reader does."""
    return [Utterance("clips", path.name, path, "", duration=read_duration(path)) for path in paths]


def measure_cache(
    paths: list[Path], resolution: Resolution, warmup_paths: list[Path], cache_directory: Path
) -> Seconds:
    keep_freed_memory()  # as every command does
    load_or_compute_features(build_utterances(warmup_paths), MSPEC, resolution, cache_directory)
    arguments = build_utterances(paths), MSPEC, resolution, cache_directory
    return measure_seconds(partial(load_or_compute_features, *arguments), cache_directory)


def measure_baseline(
    name: str, paths: list[Path], resolution: Resolution, warmup_paths: list[Path]
) -> Seconds:
    extract_features, thread_count = BASELINES[name](resolution), torch.get_num_threads()

    def extract_in_threads() -> None:
        with ThreadPoolExecutor(thread_count, "", torch.set_num_threads, (1,)) as pool:
            list(pool.map(extract_features, paths))

    list(map(extract_features, warmup_paths))
    seconds = measure_seconds(lambda: list(map(extract_features, paths)))
    return min(seconds, measure_seconds(extract_in_threads)) if len(paths) > 1 else seconds


def tabulate_mspec(directory: Path, speech: np.ndarray) -> Table:
    def create_clips(count: int, suffix: str = "wav", rate: int = SAMPLE_RATE) -> list[Path]:
        clip_directory = directory / f"{count}-{suffix}-{rate}"
        return sorted(write_clips(clip_directory, speech, count, suffix, rate).iterdir())

    warmup_paths, wav_paths = create_clips(5, "flac", 22_050), create_clips(1000)
    long_path = write_long_recording(directory / "long.wav", speech, 1200)
    cases = {
        "20 WAV clips": (create_clips(20), PHONE_RESOLUTION),
        "1,000 WAV clips": (wav_paths, PHONE_RESOLUTION),
        "the same, at 40 ms": (wav_paths, EMOTION_RESOLUTION),
        "700 FLAC clips, at 40 ms": (create_clips(700, "flac"), EMOTION_RESOLUTION),
        "400 WAV clips at 44.1 kHz": (create_clips(400, "wav", 44_100), PHONE_RESOLUTION),
        "300 MP3 clips at 48 kHz": (create_clips(300, "mp3", 48_000), PHONE_RESOLUTION),
        "20 minutes of 48 kHz stereo": ([long_path], PHONE_RESOLUTION),
    }
    table = build_table()
    for heading in ("times real time", "ours", *BASELINES, "ours /\nlibrary", "ours /\ntuned"):
        table.add_column(heading, justify="right")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for case, (paths, resolution) in iterate_with_progress(cases.items(), len(cases), "timing"):
            arguments = paths, resolution, warmup_paths
            futures = [pool.submit(measure_cache, *arguments, directory / "cache")]
            futures += [pool.submit(measure_baseline, name, *arguments) for name in BASELINES]
            audio_seconds = sum(soundfile.info(path).duration for path in paths)
            speeds = [audio_seconds / future.result() for future in futures]
            cache_speed, *library_speeds, tuned_speed, _ = speeds
            ratios = (f"{cache_speed / speed:.1f}" for speed in (max(library_speeds), tuned_speed))
            table.add_row(case, *(f"{speed:,.0f}" for speed in speeds), *ratios)
    return table


def build_random_whisper_small(directory: Path) -> PretrainedFrontend:
    import transformers

    config = transformers.WhisperConfig(
        d_model=768,
        encoder_layers=12,
        encoder_attention_heads=12,
        encoder_ffn_dim=3072,
        decoder_layers=0,
    )
    transformers.WhisperModel(config).save_pretrained(directory)
    section = {"name": "whisper", "model": str(directory), "revision": None, "layers": None}
    return PretrainedFrontend.from_config(section, ())


def tabulate_encoder(directory: Path, speech: np.ndarray, device: torch.device) -> Table:
    """Time decoding, extraction and writing on clips of 2 to 10 s, but not loading the encoder."""
    is_gpu = device.type == "cuda"
    random = np.random.default_rng(0)
    paths = [directory / f"{index}.wav" for index in range(1200 if is_gpu else 12)]
    for path in paths:
        clip = np.resize(
            speech[random.integers(SAMPLE_RATE) :],
            random.integers(2 * SAMPLE_RATE, 10 * SAMPLE_RATE),
        )
        soundfile.write(path, clip, SAMPLE_RATE)
    utterances, cache_directory = build_utterances(paths), directory / "cache"
    audio_seconds = sum(utterance.duration for utterance in utterances)
    frontend = build_random_whisper_small(directory / "encoder")
    keep_freed_memory()

    table = build_table()
    for heading in ("precision", "hop in ms", "times real time", "largest difference from ieee"):
        table.add_column(heading, justify="right")
    for resolution in (PHONE_RESOLUTION, EMOTION_RESOLUTION):
        extractor, ieee_values = frontend.build_extractor([resolution]), None
        arguments = utterances, frontend, resolution, cache_directory, device
        fill_cache = partial(load_or_compute_features, *arguments)
        for precision in ("ieee", "tf32", "float16") if is_gpu else ("ieee",):
            with (
                patch.object(encoders, "GPU_MATMUL_PRECISION", precision),
                patch.object(PretrainedFrontend, "build_extractor", return_value=extractor),
            ):
                speed = audio_seconds / measure_seconds(fill_cache, cache_directory)
            values = fill_cache()[0].values[:10_000].astype(np.float32)
            ieee_values = values if ieee_values is None else ieee_values
            difference = abs(values - ieee_values).max()
            table.add_row(precision, str(resolution.hop_ms), f"{speed:,.0f}", f"{difference:.1e}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", metavar="DEVICE", type=resolve_device)
    device = parser.parse_args().encoder
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        speech = synthesize_speech(directory)
        if device:
            table = tabulate_encoder(directory, speech, device)
        else:
            table = tabulate_mspec(directory, speech)
    stdout.print(describe_hardware(), table)


if __name__ == "__main__":
    main()
