"""The paper's frontend: log mel energies or their cepstrum, with first and second deltas."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torchaudio.functional import create_dct

from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.features.base import FeatureLayout, Frontend
from mtlspeech.features.energy import ClipRows, LogMelEnergy, compute_squared_fft, normalize_gain
from mtlspeech.features.extraction import Extractor
from mtlspeech.features.frames import Resolution

MEL_BREAK_HZ = 700


class SpectralFrontend(Frontend, frozen=True):
    """A frame holds `bands` values and, if `delta_frames` > 0, their first and second deltas."""

    names = ("mspec", "mfcc")
    version = 1

    bands: int = Field(ge=1, le=256)
    window: Literal["hann", "hamming"]
    log_floor: PositiveFloat
    delta_frames: int = Field(ge=0, le=50)
    relative_level: bool = False

    @property
    def is_cepstral(self) -> bool:
        return self.name == "mfcc"

    @property
    def frame_size(self) -> int:
        return self.bands * (3 if self.delta_frames else 1)

    @property
    def layout(self) -> FeatureLayout:
        max_mel = np.log1p(SAMPLE_RATE / 2 / MEL_BREAK_HZ)
        centers = MEL_BREAK_HZ * np.expm1(np.linspace(0, max_mel, self.bands + 2)[1:-1])
        planes = self.frame_size // self.bands
        return FeatureLayout(self.frame_size, planes, None if self.is_cepstral else centers)

    def build_extractor(self, resolutions: Sequence[Resolution]) -> Extractor:
        return SpectralExtractor(self, resolutions)

    def compute_energy(self, features: Tensor) -> Tensor:
        """Return the mean log energy over the bands."""
        if self.is_cepstral:
            return features[..., 0] / math.sqrt(self.bands)
        return features[..., : self.bands].mean(dim=-1)


class SpectralExtractor(Extractor):
    dct: Tensor | None

    def __init__(self, frontend: SpectralFrontend, resolutions: Sequence[Resolution]) -> None:
        receptive_field = max(
            resolution.window + 2 * frontend.delta_frames * resolution.hop
            for resolution in resolutions
        )
        super().__init__(resolutions, receptive_field)
        self.frontend = frontend
        self.log_mels = nn.ModuleList(
            LogMelEnergy(resolution, frontend.bands, frontend.window, frontend.log_floor)
            for resolution in resolutions
        )
        dct = create_dct(frontend.bands, frontend.bands, "ortho") if frontend.is_cepstral else None
        self.register_buffer("dct", dct)

    def forward(self, waveforms: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        if self.frontend.relative_level:
            waveforms = normalize_gain(waveforms)
        return [self._compute_features(*log_mel(waveforms)) for log_mel in self.log_mels]

    def _compute_features(self, log_mel: Tensor, clip_rows: Sequence[ClipRows]) -> list[Tensor]:
        planes = [log_mel if self.dct is None else log_mel @ self.dct]
        if radius := self.frontend.delta_frames:
            neighbor_rows = _build_neighbor_rows(clip_rows, radius, log_mel.device)
            planes.append(_compute_deltas(planes[0], neighbor_rows))
            planes.append(_compute_deltas(planes[1], neighbor_rows))
        features = torch.cat(planes, dim=1)
        return [rows.select_frames(features) for rows in clip_rows]


def _build_neighbor_rows(
    clip_rows: Sequence[ClipRows], radius: int, device: torch.device
) -> Tensor:
    """Return the indices `[2 * radius + 1, rows]` around each row, clamped to its clip."""
    offsets = torch.arange(-radius, radius + 1, device=device)[:, None]
    indices = [
        (torch.arange(start, end, device=device) + offsets).clamp(start, start + frame_count - 1)
        for start, end, frame_count in clip_rows
    ]
    return torch.cat(indices, dim=1)


def _compute_deltas(values: Tensor, neighbor_rows: Tensor) -> Tensor:
    """Return the regression slope of `[rows, bands]` over each row's neighbors.

    torchaudio's `compute_deltas` is a convolution, which is recompiled for every clip length.
    """
    radius = neighbor_rows.shape[0] // 2
    denominator = 2 * sum(offset**2 for offset in range(1, radius + 1))
    deltas = torch.zeros_like(values)
    for offset in range(1, radius + 1):
        following = values.index_select(0, neighbor_rows[radius + offset])
        preceding = values.index_select(0, neighbor_rows[radius - offset])
        deltas.add_(following.sub_(preceding), alpha=offset / denominator)
    return deltas


def compute_power_spectrum(frames: Tensor, window: Tensor, fft_size: int) -> Tensor:
    """Return the power `[..., fft_size // 2 + 1]` of `[..., samples]` frames."""
    squares = compute_squared_fft(frames, window, fft_size)
    return squares[..., 0] + squares[..., 1]
