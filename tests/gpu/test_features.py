from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mtlspeech.features import encoders, extraction
from mtlspeech.features.cache import load_or_compute_features
from mtlspeech.features.energy import SpeechBandEnergy
from mtlspeech.features.extraction import Chunker
from mtlspeech.utils.devices import set_float32_precision
from tests.features.helpers import (
    CLIP_LENGTHS,
    FRONTEND_NAMES,
    RESOLUTIONS,
    assert_features_close,
    build_frontend,
    generate_clip,
    generate_waveforms,
    write_utterance,
)
from tests.helpers import PHONE_FRAMES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")


@pytest.fixture(scope="module", params=FRONTEND_NAMES)
def frontend(request, tmp_path_factory):
    return build_frontend(request.param, tmp_path_factory.mktemp("encoder"))


def build_chunker(frontend, device):
    return Chunker(frontend.build_extractor(RESOLUTIONS), context=2, device=torch.device(device))


def build_chunks(chunker):
    clips = (waveform.numpy() for waveform in generate_waveforms())
    return [chunk for samples in clips for chunk in chunker.iterate_chunks([samples])]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("ieee", 2e-3), ("tf32", 0.05), ("float16", 0.05)]
)
def test_gpu_features_equal_cpu_features(frontend, precision, tolerance, monkeypatch):
    monkeypatch.setattr(encoders, "GPU_MATMUL_PRECISION", precision)
    cpu_chunker = build_chunker(frontend, "cpu")
    chunks = build_chunks(cpu_chunker)
    actual = build_chunker(frontend, CUDA).extract_frames(chunks)
    assert all(features.is_cuda for clips in actual for features in clips)
    assert_features_close(actual, cpu_chunker.extract_frames(chunks), tolerance)


def test_extraction_does_not_wait_for_the_gpu(frontend):
    chunker = build_chunker(frontend, CUDA)
    chunks = build_chunks(chunker)
    expected = chunker.extract_frames(chunks)  # also initializes cuFFT and cuDNN
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = chunker.extract_frames(chunks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_features_close(actual, expected, 1e-5)


def test_threads_ignore_and_keep_the_global_precision(frontend):
    chunker = build_chunker(frontend, CUDA)
    chunks = build_chunks(chunker)
    expected = chunker.extract_frames(chunks)
    with set_float32_precision("tf32"), ThreadPoolExecutor(4) as pool:
        for actual in pool.map(chunker.extract_frames, [chunks] * 8):
            assert_features_close(actual, expected, 1e-5)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_gpu_cache_equals_cpu_cache(frontend, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "GPU_BATCH_SECONDS", 60)
    utterances = [
        write_utterance(tmp_path / f"{seed}.wav", generate_clip(length, seed))
        for seed, length in enumerate([*CLIP_LENGTHS, 125 * 16_000, *CLIP_LENGTHS])
    ]
    expected, _ = load_or_compute_features(utterances, frontend, PHONE_FRAMES, tmp_path / "cpu")
    actual, _ = load_or_compute_features(utterances, frontend, PHONE_FRAMES, tmp_path / "gpu", CUDA)
    np.testing.assert_array_equal(actual.offsets, expected.offsets)
    np.testing.assert_allclose(actual.values, expected.values, atol=5e-3, rtol=1e-3)


def test_gpu_speech_band_energy_equals_that_of_the_cpu():
    waveforms = generate_waveforms()
    actual = SpeechBandEnergy().to(CUDA)([waveform.to(CUDA) for waveform in waveforms])
    assert_features_close(actual, SpeechBandEnergy()(waveforms), 0.01)
