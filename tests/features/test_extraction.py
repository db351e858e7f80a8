from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mtlspeech.features import extraction
from mtlspeech.features.extraction import AudioChunk, Chunker, Extractor, count_frames, pad_context
from tests.features.helpers import (
    CLIP_LENGTHS,
    RESOLUTIONS,
    assert_features_close,
    build_frontend,
    generate_clip,
    generate_waveforms,
)
from tests.helpers import MFCC

META = torch.device("meta")


class OperatorRecorder(TorchDispatchMode):
    """Records the operators that compute on `meta`, and those that also take a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.kernels, self.mixed_device_kernels = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        leaves = tree_leaves((args, kwargs, output))
        device_types = {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)}
        if "meta" in device_types and not operator.is_view:
            self.kernels.append(operator)
            if "cpu" in device_types and not (kwargs or {}).get("non_blocking"):
                self.mixed_device_kernels.append(operator)
        return output


def build_chunks(lengths):
    return [AudioChunk(generate_clip(length), 0, length + 1000) for length in lengths]


def test_padded_batches_equal_single_clips(frontend, monkeypatch):
    extractor, waveforms = frontend.build_extractor(RESOLUTIONS), generate_waveforms()
    expected = extractor(waveforms)
    for resolution, clips in zip(RESOLUTIONS, expected, strict=True):
        shapes = [(count_frames(n, resolution), frontend.frame_size) for n in CLIP_LENGTHS]
        assert [features.shape for features in clips] == shapes
    monkeypatch.setattr(extraction, "UNPADDED_DEVICE_TYPES", ())
    assert_features_close(extractor(waveforms), expected, 1e-3)


def test_extraction_on_a_device_has_no_blocking_transfer(frontend):
    """Reading a `meta` tensor on the host would raise."""
    chunker = Chunker(frontend.build_extractor(RESOLUTIONS), context=2, device=META)
    with OperatorRecorder() as recorder:
        features = chunker.extract_frames(build_chunks([500, 33_000, 47_001, 90_000, 100_000]))
    assert recorder.kernels
    assert not recorder.mixed_device_kernels
    assert {tensor.device for tensor in tree_leaves(features)} == {META}


@pytest.mark.parametrize(("gigabytes", "expected_seconds"), [(2, 40), (8, 120), (80, 600)])
def test_a_batch_is_sized_by_gpu_memory(gigabytes, expected_seconds, monkeypatch):
    properties = SimpleNamespace(total_memory=gigabytes * 1e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    chunker = Chunker(Extractor(RESOLUTIONS, receptive_field=0), device=torch.device("cuda"))
    assert chunker.batch_seconds == expected_seconds


def test_a_clip_in_a_whisper_batch_adds_only_two_copies(tmp_path):
    chunker = Chunker(build_frontend("whisper", tmp_path).build_extractor(RESOLUTIONS), device=META)
    kernel_counts = []
    for clip_count in (4, 14):
        with OperatorRecorder() as recorder:
            chunker.extract_frames(build_chunks(range(40_000, 40_000 + 400 * clip_count, 400)))
        kernel_counts.append(len(recorder.kernels))
    assert kernel_counts[1] - kernel_counts[0] <= 2 * 10


@pytest.mark.parametrize("context", [0, 3])
def test_chunks_give_the_frames_of_the_unsplit_recording(context, monkeypatch):
    monkeypatch.setattr(extraction, "CHUNK_SECONDS", 0.5)
    chunker, samples = Chunker(MFCC.build_extractor(RESOLUTIONS), context), generate_clip(50_001)
    chunks = list(chunker.iterate_chunks(np.array_split(samples, 7)))
    assert len(chunks) == 6
    unsplit = chunker.extractor([torch.from_numpy(samples)])
    for clips, (frames,) in zip(chunker.extract_frames(chunks), unsplit, strict=True):
        joined = torch.cat([clips[0], *(clip[2 * context :] for clip in clips[1:])])
        torch.testing.assert_close(joined, pad_context(frames, context), atol=1e-4, rtol=0)
