"""Random changes to a batch of features that imitate other voices, rooms and sentences.

On a GPU nothing here reads from or copies from the host, so a CUDA graph can capture it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtlspeech.config import AugmentConfig
from mtlspeech.features.base import FeatureLayout
from mtlspeech.features.energy import LOG_ENERGY_PER_DB

MAX_GAIN_INCREASE = 0.25  # of `gain_db`; a recording's level is that of its loudest speaker
MASK_COUNT = 2
WARP_KNOTS, COLOR_KNOTS = 4, 6
LOCAL_WARP = 0.4  # relative to the warp of all bands
NOISE_RANGE_DB, NOISE_COLOR_DB, NOISE_FLUCTUATION_DB = 30, 6, 3


class RandomSource(ABC):
    """Random tensors that depend only on the seed of the current batch."""

    @abstractmethod
    def set_seed(self, seed: Sequence[int]) -> None: ...

    @abstractmethod
    def draw_uniform(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return values in [0, 1)."""

    @abstractmethod
    def draw_integers(self, maxima: Tensor) -> Tensor:
        """Return an integer from 0 to each of `maxima`, inclusive."""

    @abstractmethod
    def round_count(self, count: float) -> int: ...

    def draw_signed(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return values in [-1, 1)."""
        return 2 * self.draw_uniform(*shape, dtype=dtype) - 1


class NumpyRandomSource(RandomSource):
    """For a CPU, where numpy's generator is several times as fast as torch's."""

    def set_seed(self, seed: Sequence[int]) -> None:
        self.generator = np.random.default_rng(seed)

    def draw_uniform(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        numpy_dtype = np.float32 if dtype == torch.float32 else np.float64
        return torch.from_numpy(self.generator.random(shape, numpy_dtype))

    def draw_integers(self, maxima: Tensor) -> Tensor:
        return torch.from_numpy(self.generator.integers(0, maxima.numpy(), endpoint=True))

    def round_count(self, count: float) -> int:
        return int(count + self.generator.random())


class DeviceRandomSource(RandomSource):
    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device)

    def set_seed(self, seed: Sequence[int]) -> None:
        self.generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))

    def draw_uniform(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=dtype, device=self.device)

    def draw_integers(self, maxima: Tensor) -> Tensor:
        return (self.draw_uniform(*maxima.shape) * (maxima + 1)).long()

    def round_count(self, count: float) -> int:
        """Not random, since a CUDA graph needs fixed shapes."""
        return math.ceil(count)


class Augmenter:
    """Applies `config` to `[batch, time, frame_size]` features, with new values for each item."""

    def __init__(
        self,
        config: AugmentConfig,
        layout: FeatureLayout,
        feature_std: NDArray[np.float64],
        device: torch.device,
    ) -> None:
        self.config, self.plane_count, self.device = config, layout.planes, device
        self.is_spectral = bool(config.spectral)
        self.random = NumpyRandomSource() if device.type == "cpu" else DeviceRandomSource(device)
        # Jitter is uniform, which is the fastest to draw; sqrt(12) gives it unit variance.
        jitter_ranges = math.sqrt(12) * (config.jitter * feature_std)
        self.jitter_ranges = torch.tensor(jitter_ranges, dtype=torch.float32, device=device)
        centers = () if layout.band_centers is None else layout.band_centers
        self.band_centers = torch.tensor(centers, device=device)

    def draw_speeds(self, batch_size: int) -> Tensor:
        """Return `[batch, 1]` source frames for each output frame."""
        return (self.config.speed * self.random.draw_signed(batch_size, 1)).exp()

    def augment_features(self, features: Tensor) -> Tensor:
        """Return the changed features. `features` may be overwritten."""
        count = self.random.round_count(self.config.share * len(features))
        if self.is_spectral and count:
            features[:count] = self._augment_spectra(features[:count])
        if self.config.jitter:
            noise = self.random.draw_uniform(*features.shape, dtype=torch.float32)
            features = noise.sub_(0.5).mul_(self.jitter_ranges).add_(features)
        return features

    def reorder_segments(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Cut the batch at some boundaries of `[batch, time]` targets, and shuffle the parts.

        A small corpus has so few sentences that a network would memorize them.
        """
        cut_values, sort_keys = self.random.draw_uniform(2, targets.numel())
        is_cut = targets != targets.roll(1, dims=1)
        is_cut &= cut_values.view_as(targets) < self.config.reorder
        is_cut[:, 0].fill_(True)
        order = sort_keys[is_cut.flatten().cumsum(dim=0) - 1].argsort(stable=True)
        reordered = features.flatten(0, 1)[order].view_as(features)
        return reordered, targets.flatten()[order].view_as(targets)

    def _augment_spectra(self, features: Tensor) -> Tensor:
        config, count = self.config, len(features)
        planes: Tensor = features.unflatten(2, (self.plane_count, -1))
        if config.warp:
            planes = planes.gather(3, self._draw_warps(count)[:, None, None].expand_as(planes))
        energies = planes[:, :, 0]
        gains = config.gain_db * ((1 + MAX_GAIN_INCREASE) * self.random.draw_uniform(count, 1) - 1)
        gains = gains + config.colour_db * self._draw_curves(count, COLOR_KNOTS)
        energies += (LOG_ENERGY_PER_DB * gains).float()[:, None]
        if config.noise_db is not None:
            levels = config.noise_db - NOISE_RANGE_DB * self.random.draw_uniform(count, 1)
            levels = levels + NOISE_COLOR_DB * self._draw_curves(count, WARP_KNOTS)
            fluctuation = self.random.draw_signed(*energies.shape, dtype=torch.float32)
            noise_db = levels.float()[:, None] + NOISE_FLUCTUATION_DB * fluctuation
            noise = energies.amax(dim=(1, 2), keepdim=True) + LOG_ENERGY_PER_DB * noise_db
            energies.copy_(energies.logaddexp(noise))
        if config.masked_bands:
            masks = self._draw_band_masks(count).float()[:, None, None]
            planes = planes.lerp(planes.mean(dim=(0, 1)), masks)
        return planes.flatten(2)

    def _draw_curves(self, count: int, knot_count: int) -> Tensor:
        """Return `[count, bands]` piecewise linear curves within ±1."""
        band_count, dtype = len(self.band_centers), torch.float64
        positions = torch.linspace(0, knot_count - 1, band_count, dtype=dtype, device=self.device)
        weights: Tensor = (
            1 - (positions - torch.arange(knot_count, device=self.device)[:, None]).abs()
        )
        return self.random.draw_signed(count, knot_count) @ weights.clamp_min(0)

    def _draw_warps(self, count: int) -> Tensor:
        """Return `[count, bands]` source bands, as for a longer or shorter vocal tract.

        Interpolating between bands would give smoother spectra than real ones.
        """
        log_factors = self.random.draw_signed(count, 1)
        log_factors = log_factors + LOCAL_WARP * self._draw_curves(count, WARP_KNOTS)
        frequencies = self.band_centers * (self.config.warp * log_factors).exp()
        return torch.bucketize(frequencies, (self.band_centers[:-1] + self.band_centers[1:]) / 2)

    def _draw_band_masks(self, count: int) -> Tensor:
        """Return `[count, bands]`, true in `MASK_COUNT` ranges of bands."""
        band_count = len(self.band_centers)
        max_width = min(self.config.masked_bands, band_count)
        max_widths = torch.full((MASK_COUNT, count, 1), max_width, device=self.device)
        widths = self.random.draw_integers(max_widths)
        starts = self.random.draw_integers(band_count - widths)
        offsets = torch.arange(band_count, device=self.device) - starts
        return ((offsets >= 0) & (offsets < widths)).any(dim=0)
