import librosa
import numpy as np
import pytest
import scipy.fft
import torch

from benchmarks.alternatives.paper import Mspec
from mtlspeech.errors import InputError
from tests.features.helpers import RESOLUTIONS
from tests.helpers import EMOTION_FRAMES, MFCC, MSPEC, PHONE_FRAMES, generate_noise


def extract_features(frontend, resolution, *clips):
    return frontend.build_extractor([resolution])([torch.as_tensor(clip) for clip in clips])[0]


def compute_librosa_features(samples, is_cepstral, window, hop, fft_size):
    # librosa centers the window in `fft_size` samples; the padding aligns its frames with ours.
    padded = np.pad(samples.astype(np.float64), (fft_size - window) // 2)
    mel = librosa.feature.melspectrogram(
        y=padded,
        sr=16_000,
        n_fft=fft_size,
        win_length=window,
        hop_length=hop,
        center=False,
        n_mels=42,
        htk=True,
        norm=None,
    )
    static = np.log(np.maximum(mel, 1e-8))
    if is_cepstral:
        static = scipy.fft.dct(static, norm="ortho", axis=0)
    deltas = librosa.feature.delta(static, width=5, mode="nearest")
    second_deltas = librosa.feature.delta(deltas, width=5, mode="nearest")
    return np.concatenate([static, deltas, second_deltas]).T


@pytest.mark.parametrize("frontend", [MSPEC, MFCC], ids=["mspec", "mfcc"])
@pytest.mark.parametrize(
    ("resolution", "window", "hop", "fft_size"),
    [(PHONE_FRAMES, 400, 160, 512), (EMOTION_FRAMES, 1600, 640, 2048)],
)
def test_features_match_librosa(frontend, resolution, window, hop, fft_size):
    chirp = librosa.chirp(fmin=100, fmax=7000, sr=16_000, duration=1.3)
    samples = generate_noise(1.3) + chirp.astype(np.float32)
    (features,) = extract_features(frontend, resolution, samples)
    assert features.shape == (1 + (len(samples) - window) // hop, 126)
    expected = compute_librosa_features(samples, frontend is MFCC, window, hop, fft_size)
    np.testing.assert_allclose(features, expected, atol=2e-3)


def test_only_mspec_has_band_centers():
    expected = librosa.mel_frequencies(44, fmin=0, fmax=8000, htk=True)[1:-1]
    np.testing.assert_allclose(MSPEC.layout.band_centers, expected)
    assert MFCC.layout == (126, 3, None)
    assert MFCC.model_copy(update={"delta_frames": 0}).layout == (42, 1, None)


@pytest.mark.parametrize("sample_count", [1, 399, 16_000])
@pytest.mark.parametrize("resolution", RESOLUTIONS)
def test_silent_and_very_short_clips_give_finite_features(sample_count, resolution):
    (features,) = extract_features(MFCC, resolution, torch.zeros(sample_count))
    assert len(features) >= 1
    assert features.isfinite().all()


def test_more_bands_than_the_window_resolves_are_rejected():
    with pytest.raises(InputError, match=r"feat\.bands=200: too many for window_ms=25"):
        MSPEC.model_copy(update={"bands": 200}).build_extractor([PHONE_FRAMES])


@pytest.mark.parametrize("resolution", RESOLUTIONS)
def test_packed_clips_do_not_affect_each_other(resolution):
    durations = (0.5, 0.001, 0.14, 11, 0.03)
    clips = [generate_noise(seconds, seed) / 10**seed for seed, seconds in enumerate(durations)]
    for actual, clip in zip(extract_features(MFCC, resolution, *clips), clips, strict=True):
        np.testing.assert_allclose(actual, extract_features(MFCC, resolution, clip)[0], atol=1e-4)


@pytest.mark.parametrize("resolution", RESOLUTIONS)
def test_the_benchmark_baseline_computes_the_same_features(resolution):
    waveform = torch.from_numpy(generate_noise(1.3))
    expected = Mspec(resolution.window_ms, resolution.hop_ms)(waveform)
    np.testing.assert_allclose(
        extract_features(MSPEC, resolution, waveform)[0], expected, atol=1e-3
    )
