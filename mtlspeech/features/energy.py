"""Log energies of waveforms, and the gain normalization and speech detection that use them."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks

from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.errors import InputError
from mtlspeech.features.extraction import (
    PaddedBatch,
    count_frames,
    fill_padding,
    map_padded_batches,
    pad_to_length,
)
from mtlspeech.features.frames import Resolution

LOG_ENERGY_PER_DB = math.log(10) / 10
MIN_ENERGY = 1e-14


def compute_log_energy(frames: Tensor) -> Tensor:
    """Return the log mean square `[...]` of `[..., samples]`, without the DC offset."""
    centered = frames - frames.mean(dim=-1, keepdim=True)
    return centered.square_().mean(dim=-1).clamp_min_(MIN_ENERGY).log_()


def compute_highpass_energy(frames: Tensor) -> Tensor:
    """Return the log energy of the first difference, which suppresses low-frequency noise."""
    return compute_log_energy(frames[..., 1:] - frames[..., :-1])


WINDOW_FUNCTIONS = {"hann": torch.hann_window, "hamming": torch.hamming_window}
CPU_FFT_BATCH_SAMPLES = 1 << 19  # keeps the spectra in the processor's cache
GPU_FFT_BATCH_SAMPLES = 1 << 26  # bounds their memory
BAND_GROUP_SIZE = 16


class ClipRows(NamedTuple):
    """The rows `[start, end)` of one clip in a packed batch. The first `frame_count` are valid."""

    start: int
    end: int
    frame_count: int

    def select_frames(self, rows: Tensor) -> Tensor:
        return rows.narrow(0, self.start, self.frame_count)


class LogMelEnergy(nn.Module):
    """Log energies of triangular bands of height 1, equally spaced in HTK mel up to 8 kHz."""

    window: Tensor

    def __init__(self, resolution: Resolution, bands: int, window: str, log_floor: float) -> None:
        super().__init__()
        self.resolution, self.log_floor = resolution, log_floor
        window_values = WINDOW_FUNCTIONS[window](resolution.window)
        self.register_buffer("window", pad_to_length(window_values, resolution.fft_size))
        bin_count = resolution.fft_size // 2 + 1
        with warnings.catch_warnings(action="ignore"):  # an empty band is an error below
            filters = melscale_fbanks(bin_count, 0, SAMPLE_RATE / 2, bands, SAMPLE_RATE)
        if not filters.any(dim=0).all():
            raise InputError(
                f"feat.bands={bands}: too many for window_ms={resolution.window_ms}; "
                "a band would contain no FFT bin"
            )
        self.band_groups = nn.ModuleList(map(_BandGroup, filters.split(BAND_GROUP_SIZE, dim=1)))

    def forward(self, waveforms: Sequence[Tensor]) -> tuple[Tensor, list[ClipRows]]:
        """Map `[samples]` clips to one `[rows, bands]` tensor, and the rows of each clip.

        The clips are packed, because call overhead dominates on a short one.
        """
        samples, clip_rows = self._pack_waveforms(waveforms)
        fft_size = self.resolution.fft_size
        frames = samples.unfold(0, fft_size, self.resolution.hop)
        batch_samples = CPU_FFT_BATCH_SAMPLES if samples.is_cpu else GPU_FFT_BATCH_SAMPLES
        is_exporting = torch.compiler.is_exporting()  # an exported graph cannot loop on the length
        energies = []
        for batch in [frames] if is_exporting else frames.split(batch_samples // fft_size):
            squares = compute_squared_fft(batch, self.window, fft_size).flatten(1).T
            energies.append(torch.cat([group(squares) for group in self.band_groups]).T)
        return torch.cat(energies).clamp_min_(self.log_floor).log_(), clip_rows

    def _pack_waveforms(self, waveforms: Sequence[Tensor]) -> tuple[Tensor, list[ClipRows]]:
        """Concatenate the clips, each from a multiple of the hop, so that one view frames them all.

        The window's zero padding overlaps the next clip, so all samples must be finite.
        """
        window, hop = self.resolution.window, self.resolution.hop
        parts, clip_rows, start = [], [], 0
        for waveform in waveforms:
            length = waveform.shape[0]
            row_count = (cast(int, torch.sym_max(length, window)) + hop - 1) // hop
            parts += [waveform, waveform.new_zeros(row_count * hop - length)]
            frame_count = count_frames(length, self.resolution)
            clip_rows.append(ClipRows(start, start + row_count, frame_count))
            start += row_count
        return torch.cat([*parts, parts[0].new_zeros(len(self.window) - 1)]), clip_rows


class _BandGroup(nn.Module):
    """Adjacent mel filters, applied only to the FFT bins that they cover."""

    weights: Tensor

    def __init__(self, filters: Tensor) -> None:
        super().__init__()
        weights = filters.repeat_interleave(2, dim=0)  # for the real and the imaginary part
        nonzero_rows = weights.any(dim=1).nonzero()
        self.rows = slice(int(nonzero_rows[0]), int(nonzero_rows[-1]) + 1)
        self.register_buffer("weights", weights[self.rows].T.contiguous())

    def forward(self, squares: Tensor) -> Tensor:
        """Map `[2 * bins, frames]` to `[bands, frames]`."""
        return self.weights @ squares[self.rows]


def compute_squared_fft(frames: Tensor, window: Tensor, fft_size: int) -> Tensor:
    """Return the squared real and imaginary parts `[..., bins, 2]` of `[..., samples]` frames."""
    return torch.view_as_real(torch.fft.rfft(frames * window, fft_size)).square_()


BLOCK_SAMPLES = 400
RUN_BLOCKS = 3  # a sound that lasts fewer blocks is a click
LOUDNESS_EXPONENT = 0.75  # a run is weighted by this power of its energy
MAX_CREST_DB = 43
TARGET_RMS = 0.1
# A clip of PAUSE_BLOCKS or more with a dynamic range of STEADY_DB or less is a pause.
PAUSE_BLOCKS, PAUSE_ATTENUATION_DB = 120, 45
STEADY_DB, UNSTEADY_DB = 3, 7


def normalize_gain(waveforms: Sequence[Tensor]) -> list[Tensor]:
    """Remove the DC offset of each `[samples]` clip, and scale its loud parts to `TARGET_RMS`.

    Pauses and clicks have little effect on the gain.
    """
    return map_padded_batches(_normalize_batch, waveforms, int.bit_length)


def _normalize_batch(batch: PaddedBatch) -> list[Tensor]:
    waveforms, lengths = batch.waveforms, batch.build_length_tensor()
    padded = pad_to_length(waveforms, RUN_BLOCKS * BLOCK_SAMPLES)
    blocks = padded.unfold(1, BLOCK_SAMPLES, BLOCK_SAMPLES)
    block_counts = (lengths // BLOCK_SAMPLES).clamp_min(RUN_BLOCKS)
    is_padding = is_run_padding = None
    if len(batch.lengths) > 1:
        is_padding = torch.arange(blocks.shape[1], device=blocks.device) >= block_counts[:, None]
        is_run_padding = is_padding[:, RUN_BLOCKS - 1 :]

    energies = compute_log_energy(blocks)
    run_energies = energies.unfold(1, RUN_BLOCKS, 1).amin(dim=2)
    run_weights = fill_padding(LOUDNESS_EXPONENT * run_energies, is_run_padding, -math.inf)
    levels = (run_energies * run_weights.softmax(dim=1)).sum(dim=1)
    peaks = fill_padding(energies, is_padding, -math.inf).amax(dim=1)
    levels = levels.maximum(peaks - MAX_CREST_DB * LOG_ENERGY_PER_DB)
    pause_scores = _compute_pause_scores(blocks, block_counts, is_run_padding)
    levels = levels + pause_scores * PAUSE_ATTENUATION_DB * LOG_ENERGY_PER_DB

    gains, offsets = (math.log(TARGET_RMS) - levels / 2).exp(), waveforms.sum(dim=1) / lengths
    normalized = (waveforms - offsets[:, None]).mul_(gains[:, None])
    return [normalized[index].narrow(0, 0, length) for index, length in enumerate(batch.lengths)]


def _compute_pause_scores(
    blocks: Tensor, block_counts: Tensor, is_run_padding: Tensor | None
) -> Tensor:
    """Return `[clips]` from 0 to 1. Room noise amplified to speech level resembles a fricative."""
    runs = compute_highpass_energy(blocks).unfold(1, RUN_BLOCKS, 1)
    loudest = fill_padding(runs.amin(dim=2), is_run_padding, -math.inf).amax(dim=1)
    quietest = fill_padding(runs.amax(dim=2), is_run_padding, math.inf).amin(dim=1)
    dynamic_range_db = (loudest - quietest) / LOG_ENERGY_PER_DB
    steadiness = (UNSTEADY_DB - dynamic_range_db) / (UNSTEADY_DB - STEADY_DB)
    return steadiness.clamp_(0, 1) * (block_counts / (PAUSE_BLOCKS / 2) - 1).clamp_(0, 1)


SPEECH_RESOLUTION = Resolution(window_ms=32, hop_ms=20)
SPEECH_BANDS = slice(1, 13)  # of 16 mel bands: about 200 to 4,000 Hz
FULL_SCALE_DB = 10 * math.log10(1.5 * (SPEECH_RESOLUTION.window / 4) ** 2)  # a Hann-windowed sine
AUDIBLE_DB = -80
MEDIAN_FILTER_FRAMES = 5  # removes clicks
MIN_SPEECH_RISE_DB, MIN_SPEECH_FRAMES = 4, 4


class SpeechBandEnergy(nn.Module):
    """The energy in the frequency range of speech, at `SPEECH_RESOLUTION`."""

    def __init__(self) -> None:
        super().__init__()
        self.log_mel = LogMelEnergy(SPEECH_RESOLUTION, bands=16, window="hann", log_floor=1e-12)

    def forward(self, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        """Map each `[samples]` clip to `[frames]`, in dB relative to full scale."""
        log_mel, clip_rows = self.log_mel(waveforms)
        energies_db = log_mel[:, SPEECH_BANDS].logsumexp(dim=1) / LOG_ENERGY_PER_DB - FULL_SCALE_DB
        return [rows.select_frames(energies_db) for rows in clip_rows]


def has_speech(energies_db: NDArray[np.float32], may_be_steady: bool = False) -> bool:
    """Return whether `SpeechBandEnergy` rises above its floor, unlike silence, hum and hiss.

    With `may_be_steady`, as for sustained vowels, any audible frame counts as speech.
    """
    audible = energies_db[energies_db > AUDIBLE_DB]
    if may_be_steady:
        return len(audible) > 0
    if len(audible) < MEDIAN_FILTER_FRAMES:
        return False
    smoothed = np.median(sliding_window_view(audible, MEDIAN_FILTER_FRAMES), axis=1)
    threshold = np.quantile(smoothed, 0.1) + MIN_SPEECH_RISE_DB
    return bool(np.sum(smoothed > threshold) >= MIN_SPEECH_FRAMES)
