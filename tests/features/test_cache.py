import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from mtlspeech.corpora import audio
from mtlspeech.corpora.corpus import Span
from mtlspeech.errors import InputError
from mtlspeech.features import cache, extraction
from mtlspeech.features.cache import load_or_compute_features
from mtlspeech.features.spectral import SpectralFrontend
from tests.features.helpers import generate_clip, write_utterance
from tests.helpers import EMOTION_FRAMES, MFCC, MSPEC, PHONE_FRAMES, generate_noise, write_audio

# Random projections of features, by name, `AUDIO_DECODING_VERSION` and `Frontend.version`. If the
# features change, increment a version, so that users' caches are recomputed, and add a new entry.
REFERENCE_PROJECTIONS = {
    ("mspec", 1, 1): [0.845, 0.375, 0.481, 1.01],
    ("mfcc", 1, 1): [-1.105, 0.244, -0.072, -0.572],
    ("whisper", 1, 1): [0.118, -0.557, -0.883, 1.154],
    ("wav2vec2", 1, 1): [0.629, -1.869, 1.008, 1.29],
}


def load_frames(utterances, cache_directory, frontend=MSPEC, resolution=PHONE_FRAMES):
    frames, faults = load_or_compute_features(utterances, frontend, resolution, cache_directory)
    assert not faults
    return frames


def assert_matches_extractor(frames, utterances):
    extractor = frames.frontend.build_extractor([frames.resolution])
    waveforms = [torch.from_numpy(audio.read_audio(*utterance.clip)) for utterance in utterances]
    expected = [extractor([waveform])[0][0] for waveform in waveforms]
    assert np.diff(frames.offsets).tolist() == [len(features) for features in expected]
    np.testing.assert_allclose(frames.values, torch.cat(expected), atol=1e-4)


@pytest.fixture
def utterances(tmp_path):
    return [
        write_utterance(tmp_path / f"{seed}.wav", generate_noise(0.2 + seed / 10, seed))
        for seed in range(3)
    ]


@pytest.fixture
def decoder_spy():
    with patch.object(cache, "iterate_audio_blocks", wraps=audio.iterate_audio_blocks) as spy:
        yield spy


def test_features_do_not_change_without_a_new_version(frontend, tmp_path):
    stereo = np.stack([generate_clip(30_000, seed) for seed in (1, 2)], axis=1)
    utterances = [
        write_utterance(tmp_path / "stereo.wav", stereo, 24_000),
        write_utterance(tmp_path / "two_chunks.flac", generate_clip(61 * 16_000)),
    ]
    frames = load_frames(utterances, tmp_path, frontend, EMOTION_FRAMES)
    random, projections = np.random.RandomState(0), []
    for features in np.split(frames.values, frames.offsets[1:-1]):
        weights = random.normal(0, features.size**-0.5, (2, features.size))
        projections += (weights @ features.ravel()).tolist()
    key = (frontend.name, cache.AUDIO_DECODING_VERSION, frontend.version)
    assert projections == pytest.approx(REFERENCE_PROJECTIONS[key], abs=0.003)


def test_the_key_has_our_versions_and_no_library_version(
    utterances, decoder_spy, tmp_path, monkeypatch
):
    def count_computations():
        load_frames(utterances, tmp_path)
        return decoder_spy.call_count / len(utterances)

    assert count_computations() == 1
    for library in ("soundfile", "soxr", "torch", "torchaudio"):
        monkeypatch.setattr(f"{library}.__version__", "99.0")
    assert count_computations() == 1
    monkeypatch.setattr(SpectralFrontend, "version", SpectralFrontend.version + 1)
    assert count_computations() == 2
    monkeypatch.setattr(cache, "AUDIO_DECODING_VERSION", cache.AUDIO_DECODING_VERSION + 1)
    assert count_computations() == 3


def test_concurrent_jobs_compute_once_and_map_the_result(utterances, decoder_spy, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(load_frames, utterances, tmp_path) for _ in range(4)]
    assert decoder_spy.call_count == len(utterances)
    for future in futures:
        assert isinstance(future.result().values, np.memmap)
        assert_matches_extractor(future.result(), utterances)


@pytest.mark.parametrize(
    ("updates", "resolution"),
    [
        ({}, EMOTION_FRAMES),
        ({"name": "mfcc"}, PHONE_FRAMES),
        ({"window": "hamming"}, PHONE_FRAMES),
        ({"log_floor": 1.0}, PHONE_FRAMES),
        ({"delta_frames": 3}, PHONE_FRAMES),
        ({"delta_frames": 0}, PHONE_FRAMES),
        ({"relative_level": True}, PHONE_FRAMES),
    ],
)
def test_every_setting_is_in_the_key(utterances, tmp_path, updates, resolution):
    load_frames(utterances, tmp_path)
    frames = load_frames(utterances, tmp_path, MSPEC.model_copy(update=updates), resolution)
    assert_matches_extractor(frames, utterances)


def test_the_span_is_in_the_key(utterances, tmp_path):
    load_frames(utterances, tmp_path)
    trimmed = [replace(utterance, span=Span(0.05, 0.15)) for utterance in utterances]
    assert_matches_extractor(load_frames(trimmed, tmp_path), trimmed)


def test_replaced_audio_is_detected_at_the_same_size_and_mtime(utterances, tmp_path):
    load_frames(utterances, tmp_path)
    original_stat = utterances[0].audio.stat()
    write_audio(utterances[0].audio, generate_noise(0.2, seed=99))
    os.utime(utterances[0].audio, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert_matches_extractor(load_frames(utterances, tmp_path), utterances)


def test_an_interrupted_job_leaves_no_partial_entry(utterances, decoder_spy, tmp_path):
    decoder_spy.side_effect = [[generate_noise(0.2)], KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        load_frames(utterances, tmp_path)
    decoder_spy.side_effect = None
    assert_matches_extractor(load_frames(utterances, tmp_path), utterances)


def test_the_error_names_a_damaged_entry(utterances, tmp_path):
    load_frames(utterances, tmp_path)
    (values_path,) = tmp_path.rglob(cache.VALUES_FILE)
    values_path.write_bytes(values_path.read_bytes()[:1000])
    with pytest.raises(InputError, match=f"{values_path.parent.name}: damaged"):
        load_frames(utterances, tmp_path)


def test_an_undecodable_clip_is_reported_and_has_no_frames(utterances, tmp_path):
    samples = np.concatenate([generate_noise(0.2), [np.nan], generate_noise(0.2)])
    utterance = write_utterance(tmp_path / "nan.wav", samples, subtype="FLOAT")
    faulty, valid = (replace(utterance, span=Span(0, end)) for end in (0.3, 0.1))
    for _ in ("computed", "cached"):
        frames, faults = load_or_compute_features(
            [faulty, valid, *utterances], MSPEC, PHONE_FRAMES, tmp_path
        )
        assert list(faults) == [faulty.clip]
        assert faults[faulty.clip].startswith(f"{faulty.audio}: ")
        assert "not finite" in faults[faulty.clip]
        assert_matches_extractor(frames, [valid, *utterances])


@pytest.mark.parametrize("batch_seconds", [0.2, 1], ids=["cpu_batches", "gpu_batches"])
def test_short_long_and_faulty_clips_keep_their_order(tmp_path, monkeypatch, batch_seconds):
    """A long faulty clip fails after its first chunks were written."""

    def build_chunker(*args, **kwargs):
        chunker = extraction.Chunker(*args, **kwargs)
        chunker.batch_seconds = batch_seconds
        return chunker

    monkeypatch.setattr(cache, "Chunker", build_chunker)
    monkeypatch.setattr(cache, "CHUNK_SECONDS", 0.2)
    monkeypatch.setattr(extraction, "CHUNK_SECONDS", 0.2)
    monkeypatch.setattr(audio, "BLOCK_SAMPLES", 4000)
    utterances, faulty_indices = [], (1, 3, 7, 11)
    for index, seconds in enumerate([0.1, 0.05, 0.1, 0.5, 0.1, 1.7, 0.2, 1.4, 0.3, 0.6, 0.1, 2]):
        samples = generate_noise(seconds, seed=index)
        samples[-1] = np.nan if index in faulty_indices else 0
        utterances.append(write_utterance(tmp_path / f"{index}.wav", samples, subtype="FLOAT"))
    utterances[9] = replace(utterances[9], duration=0)  # not measured by its reader
    frames, faults = load_or_compute_features(utterances, MSPEC, PHONE_FRAMES, tmp_path)
    assert list(faults) == [utterances[index].clip for index in faulty_indices]
    valid = [utterance for utterance in utterances if utterance.clip not in faults]
    assert_matches_extractor(frames, valid)


@pytest.mark.parametrize("frontend", [MSPEC, MFCC])
def test_silent_and_very_short_clips_give_finite_features(tmp_path, frontend):
    utterances = [
        write_utterance(tmp_path / "silence.wav", np.zeros(8000)),
        write_utterance(tmp_path / "one_sample.wav", np.ones(1) / 2, 96_000),
        write_utterance(tmp_path / "six_channels.wav", np.ones((5, 6)) / 2, 8000),
    ]
    frames = load_frames(utterances, tmp_path, frontend, EMOTION_FRAMES)
    assert np.diff(frames.offsets).tolist() == [11, 1, 1]
    assert np.isfinite(frames.values).all()
