"""Frontends and clips that the CPU and the GPU feature tests share."""

import numpy as np
import pytest
import torch

from mtlspeech.corpora.corpus import Utterance
from mtlspeech.features.pretrained import PretrainedFrontend
from tests.helpers import EMOTION_FRAMES, MFCC, MSPEC, PHONE_FRAMES, write_audio

RESOLUTIONS = [PHONE_FRAMES, EMOTION_FRAMES]
FRONTEND_NAMES = ["mspec", "mfcc", "whisper", "wav2vec2"]
# Shorter than a frame; several in one bucket; equal frame counts; 1, 2 and 3 encoder segments.
CLIP_LENGTHS = [1, 90_000, 500, 33_000, 47_001, 150_000, 33_010, 80_080, 80_400, 64_500, 5000]


def generate_clip(sample_count, seed=0):
    """Return amplitude-modulated noise with a DC offset. `RandomState` draws never change."""
    random = np.random.RandomState(seed)
    envelope = 0.01 + np.sin(np.arange(sample_count) / 1500 + seed) ** 4
    samples = 0.01 + random.normal(0, 0.2 / (1 + seed % 5) ** 2, sample_count) * envelope
    return samples.astype(np.float32)


def generate_waveforms(lengths=CLIP_LENGTHS):
    return [torch.from_numpy(generate_clip(length, seed)) for seed, length in enumerate(lengths)]


def write_utterance(path, samples, rate=16_000, **options):
    write_audio(path, samples, rate, **options)
    return Utterance("test", path.stem, path, "speaker", "sad", duration=len(samples) / rate)


def write_encoder(name, directory):
    """Save a small encoder whose random weights depend on neither torch nor transformers."""
    transformers = pytest.importorskip("transformers")
    if name == "whisper":
        config = transformers.WhisperConfig(
            d_model=32,
            encoder_layers=4,
            encoder_attention_heads=2,
            encoder_ffn_dim=32,
            decoder_layers=0,
        )
    else:
        config = transformers.Wav2Vec2Config(
            hidden_size=32,
            num_hidden_layers=3,
            num_attention_heads=2,
            intermediate_size=32,
            conv_dim=[16] * 7,
        )
    model = transformers.AutoModel.from_config(config)
    for key, weight in model.state_dict().items():
        values = np.random.RandomState(list(key.encode())).normal(0, 0.15, weight.shape)
        weight.copy_(torch.from_numpy(values + key.endswith("norm.weight")))
    model.save_pretrained(directory)
    return directory


def build_pretrained_frontend(name, model):
    section = {"name": name, "model": str(model), "revision": None, "layers": None}
    return PretrainedFrontend.from_config(section, ())


def build_frontend(name, directory):
    """Return one of `FRONTEND_NAMES`. Only `mspec` has no gain normalization."""
    if name == "mspec":
        return MSPEC
    if name == "mfcc":
        return MFCC.model_copy(update={"relative_level": True})
    return build_pretrained_frontend(name, write_encoder(name, directory))


def assert_features_close(actual, expected, tolerance):
    """Compare features by resolution and then by clip, on any devices."""
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_device=False)
