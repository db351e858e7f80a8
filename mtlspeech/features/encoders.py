"""Running a frozen pretrained encoder on clips of any length."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, TypeVar, cast

import torch
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks

from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.features.energy import compute_highpass_energy, normalize_gain
from mtlspeech.features.extraction import (
    Extractor,
    PaddedBatch,
    count_frames,
    fill_padding,
    map_padded_batches,
    pad_to_length,
)
from mtlspeech.features.frames import Resolution
from mtlspeech.kernels import freeze_model
from mtlspeech.utils.devices import set_float32_precision

GPU_MATMUL_PRECISION: Literal["ieee", "tf32", "float16"] = "ieee"
"""The precision of an encoder's convolutions and transformer layers on a GPU."""
ENCODER_RESOLUTION = Resolution(window_ms=25, hop_ms=20)  # of both families
MIN_CLIP_SAMPLES = ENCODER_RESOLUTION.window + ENCODER_RESOLUTION.hop
# Attention and position embeddings make a frame depend on the input length. A long clip is
# therefore encoded in overlapping segments of about the length of an utterance.
SEGMENT_FRAMES, MIN_OVERLAP_FRAMES = 250, 40
SEGMENT_HOP_FRAMES = SEGMENT_FRAMES - MIN_OVERLAP_FRAMES
WHISPER_MEL_HOP = 160

Count = TypeVar("Count", int, Tensor)


class Encoder(nn.Module):
    """A transformers model that returns the outputs of `layers`, which are counted from 1."""

    bucket_frames: ClassVar[int] = 1
    """Segments in one batch differ in length by less than this. 1 rules out padding."""

    def __init__(self, model: Any, layers: Sequence[int]) -> None:
        super().__init__()
        self.model, self.layers = model, layers

    def forward(self, segments: Tensor, frame_counts: Tensor | None = None) -> list[Tensor]:
        """Map `[segments, samples]` to each layer's `[segments, frames, width]`.

        `frame_counts` is `[segments, 1]`, or None if no segment is padded.
        """
        raise NotImplementedError


class WhisperEncoder(Encoder):
    """Accepts any length, whereas the forward pass of transformers requires 30 seconds."""

    bucket_frames = 50
    dft_basis: Tensor
    mel_filters: Tensor

    def __init__(self, model: Any, layers: Sequence[int]) -> None:
        super().__init__(model.encoder, layers)
        window, bands = ENCODER_RESOLUTION.window, model.config.num_mel_bins
        # A matrix product, because ONNX's DFT is inexact unless its size is a power of two.
        dft_basis = torch.view_as_real(torch.fft.rfft(torch.hann_window(window).diag()))
        filters = melscale_fbanks(window // 2 + 1, 0, 8000, bands, SAMPLE_RATE, "slaney", "slaney")
        self.register_buffer("dft_basis", dft_basis.flatten(1))
        self.register_buffer("mel_filters", filters.repeat_interleave(2, dim=0))

    def forward(self, segments: Tensor, frame_counts: Tensor | None = None) -> list[Tensor]:
        frames = segments.unfold(1, ENCODER_RESOLUTION.window, WHISPER_MEL_HOP)
        log_mel = ((frames @ self.dft_basis).square() @ self.mel_filters).clamp_min(1e-10).log10()
        log_mel = log_mel.transpose(1, 2)
        is_padding = attention_mask = None
        if frame_counts is not None:
            # A segment of n frames has 2n - 1 mel frames; the second convolution has stride 2.
            mel_indices = torch.arange(log_mel.shape[2], device=log_mel.device)
            is_padding = (mel_indices >= 2 * frame_counts - 1)[:, None]
            attention_mask = torch.where(is_padding[:, None, :, ::2], -math.inf, 0.0)
        maxima = fill_padding(log_mel, is_padding, -math.inf).amax(dim=(1, 2), keepdim=True)
        hidden = (log_mel.maximum(maxima - 8) + 4) / 4
        outputs = {}
        with _set_matmul_precision(segments.device):
            for convolution in (self.model.conv1, self.model.conv2):
                # Zeros equal the convolution's padding at the end of an unpadded segment.
                hidden = nn.functional.gelu(convolution(fill_padding(hidden, is_padding, 0)))
            positions = torch.arange(hidden.shape[2], device=hidden.device)
            hidden = hidden.transpose(1, 2).contiguous() + self.model.embed_positions(positions)
            for number, layer in enumerate(self.model.layers, start=1):
                hidden = layer(hidden, attention_mask)
                if number in self.layers:
                    outputs[number] = hidden
        return [outputs[number] for number in self.layers]


class Wav2Vec2Encoder(Encoder):
    """Ignores `frame_counts`: it gets no padding, which would affect its group normalization."""

    def forward(self, segments: Tensor, frame_counts: Tensor | None = None) -> list[Tensor]:
        centered = segments - segments.mean(dim=1, keepdim=True)
        standardized = centered * (centered.square().mean(dim=1, keepdim=True) + 1e-7).rsqrt()
        with _set_matmul_precision(segments.device):
            hidden_states = self.model(standardized, output_hidden_states=True).hidden_states
        return [hidden_states[number].float() for number in self.layers]


def _set_matmul_precision(device: torch.device) -> AbstractContextManager[object]:
    if device.type != "cuda":
        return nullcontext()
    if GPU_MATMUL_PRECISION == "float16":
        return torch.autocast("cuda", torch.float16)
    return set_float32_precision(GPU_MATMUL_PRECISION)


class EncoderExtractor(Extractor):
    """Runs the encoder once per clip, and interpolates its frames at each resolution."""

    def __init__(self, encoder: Encoder, resolutions: Sequence[Resolution]) -> None:
        # Attention reaches further than the overlap, but with little effect.
        super().__init__(resolutions, MIN_OVERLAP_FRAMES * ENCODER_RESOLUTION.hop)
        self.encoder = encoder
        freeze_model(encoder)

    def forward(self, waveforms: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        waveforms = normalize_gain(waveforms)
        features = map_padded_batches(self._extract_batch, waveforms, self._get_bucket)
        return list(zip(*features, strict=True))

    def _get_bucket(self, sample_count: int) -> tuple[int, int]:
        """Return a key that only clips with equally many, similarly long segments share."""
        frame_count = _count_encoder_frames(max(sample_count, MIN_CLIP_SAMPLES))
        segment_count, segment_frames = _plan_segments(frame_count)
        return segment_count, math.ceil(segment_frames / self.encoder.bucket_frames)

    def _extract_batch(self, batch: PaddedBatch) -> Iterator[list[Tensor]]:
        """Yield each clip's `[frames, frame_size]` at every resolution."""
        lengths = batch.build_length_tensor().clamp_min(MIN_CLIP_SAMPLES)[:, None]
        frame_counts = _count_encoder_frames(lengths)
        encoded = self._encode_batch(batch, frame_counts)
        features = [
            interpolate_frames(encoded, frame_counts, batch.waveforms.shape[1], resolution)
            for resolution in self.resolutions
        ]
        for index, length in enumerate(batch.lengths):
            yield [
                frames[index].narrow(0, 0, count_frames(length, resolution))
                for frames, resolution in zip(features, self.resolutions, strict=True)
            ]

    def _encode_batch(self, batch: PaddedBatch, frame_counts: Tensor) -> Tensor:
        """Return `[clips, frames, frame_size]` at `ENCODER_RESOLUTION`: the layers, then energy."""
        waveforms = pad_to_length(batch.waveforms, MIN_CLIP_SAMPLES)
        window, hop, device = ENCODER_RESOLUTION.window, ENCODER_RESOLUTION.hop, waveforms.device
        clip_count, frame_count = len(batch.lengths), _count_encoder_frames(waveforms.shape[1])
        segment_count, segment_frames = _plan_segments(frame_count)

        # A clip's last segment ends at its last frame, so only a lone segment can be padded.
        start_frames = torch.arange(segment_count, device=device) * SEGMENT_HOP_FRAMES
        start_frames = start_frames.minimum((frame_counts - segment_frames).clamp_min(0))
        sample_offsets = torch.arange((segment_frames - 1) * hop + window, device=device)
        segments = _gather_rows(waveforms, start_frames[:, :, None] * hop + sample_offsets)
        is_padded = clip_count > 1 and _count_encoder_frames(min(batch.lengths)) < segment_frames
        layers = self.encoder(segments.flatten(0, 1), frame_counts if is_padded else None)
        hidden = torch.stack(layers, dim=2)
        hidden = nn.functional.layer_norm(hidden, hidden.shape[-1:])  # into the range of float16

        # Each frame is read from one segment, at least half an overlap from where that was cut.
        frame_indices = torch.arange(frame_count, device=device)
        segment_indices = (frame_indices - MIN_OVERLAP_FRAMES // 2).clamp_min(0)
        segment_indices = (segment_indices // SEGMENT_HOP_FRAMES).clamp_max(segment_count - 1)
        positions = (frame_indices - start_frames[:, segment_indices]).clamp_max(segment_frames - 1)
        hidden = hidden.flatten(2).unflatten(0, (clip_count, -1)).flatten(1, 2)
        features = _gather_rows(hidden, segment_indices * segment_frames + positions)
        energies = compute_highpass_energy(waveforms.unfold(1, window, hop))
        return torch.cat([features, energies[:, frame_indices, None]], dim=2)


def _count_encoder_frames(sample_count: Count) -> Count:
    """Like `count_frames`, but without its minimum, which would slow down the ONNX export."""
    return (sample_count - ENCODER_RESOLUTION.window) // ENCODER_RESOLUTION.hop + 1


def _plan_segments(frame_count: int) -> tuple[int, int]:
    """Return the number of segments in a clip, and the number of frames in each."""
    segment_frames = cast(int, torch.sym_min(frame_count, SEGMENT_FRAMES))
    hop_count = (frame_count - segment_frames + SEGMENT_HOP_FRAMES - 1) // SEGMENT_HOP_FRAMES
    return hop_count + 1, segment_frames


def interpolate_frames(
    features: Tensor, frame_counts: Tensor, sample_count: int, resolution: Resolution
) -> Tensor:
    """Interpolate `[clips, frames, size]` from `ENCODER_RESOLUTION` to `resolution`.

    `frame_counts` is `[clips, 1]`, and `sample_count` is the length of the longest clip.
    """
    frame_indices = torch.arange(count_frames(sample_count, resolution), device=features.device)
    centers = frame_indices * resolution.hop + resolution.window // 2
    offsets = (centers - ENCODER_RESOLUTION.window // 2).clamp_min(0)
    left_indices = offsets // ENCODER_RESOLUTION.hop
    left = _gather_rows(features, left_indices.minimum(frame_counts - 1))
    right = _gather_rows(features, (left_indices + 1).minimum(frame_counts - 1))
    return left.lerp_(right, (offsets % ENCODER_RESOLUTION.hop / ENCODER_RESOLUTION.hop)[:, None])


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[clip, indices[clip]]` for each clip, the first dimension of both."""
    first_rows = torch.arange(values.shape[0], device=values.device)[:, None] * values.shape[1]
    rows = values.flatten(0, 1).index_select(0, (indices.flatten(1) + first_rows).flatten())
    return torch.unflatten(rows, 0, indices.shape)
