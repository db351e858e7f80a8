"""Vowel features: from a waveform to a token's spectra and pitch, and from those to blocks.

A token is one instance of a vowel. A block is a run of adjacent frequency bands, and its position
is the index of its lowest band.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torchaudio.functional import create_dct

from mtlspeech.corpora.audio import SAMPLE_RATE, Samples, read_audio
from mtlspeech.corpora.corpus import Clip, Seconds, Span, Utterance
from mtlspeech.errors import InputError
from mtlspeech.features.energy import AUDIBLE_DB
from mtlspeech.features.spectral import compute_power_spectrum
from mtlspeech.utils.console import iterate_with_progress

# Pitch estimation. Windows, hops and periods are in samples, here and below.

FFT_SIZE = 1024
PITCH_WINDOW = 768  # 48 ms: three periods of the lowest voice
MIN_PERIOD, MAX_PERIOD = 28, 250  # 571 to 64 Hz
POWER_EXPONENT = 1 / 3  # compression, so that a harmonic on a formant is not taken for the pitch
OCTAVE_PENALTY = 0.01  # without it, twice the period correlates as well as the period
MAX_LOG_PITCH_DEVIATION = 0.3  # from the token's median, which excludes octave errors


def estimate_pitch(frames: Tensor) -> Tensor:
    """Return the pitch in Hz, `[tokens, times]`, of `[tokens, times, PITCH_WINDOW]` frames."""
    periods = torch.arange(MIN_PERIOD, MAX_PERIOD, dtype=torch.float32)
    scores = _compute_periodicity(frames) - OCTAVE_PENALTY * periods.log2()
    median_period = periods[scores.argmax(dim=-1)].median(dim=1).values
    is_outlier = (periods / median_period[:, None, None]).log().abs() > MAX_LOG_PITCH_DEVIATION
    return SAMPLE_RATE / periods[scores.masked_fill(is_outlier, -torch.inf).argmax(dim=-1)]


def _compute_periodicity(frames: Tensor) -> Tensor:
    """Return the normalized autocorrelation, `[..., periods]`, of `[..., samples]` frames.

    It is computed from a compressed spectrum (Tolonen and Karjalainen 2000).
    """
    frequencies = torch.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
    band_pass = (frequencies > 55) / (1 + (frequencies / 1500) ** 4)
    centered = frames - frames.mean(dim=-1, keepdim=True)
    power = compute_power_spectrum(centered, torch.hann_window(frames.shape[-1]), FFT_SIZE)
    correlation: Tensor = torch.fft.irfft(power**POWER_EXPONENT * band_pass)
    return correlation[..., MIN_PERIOD:MAX_PERIOD] / correlation[..., :1].clamp_min(1e-12)


# Vowel detection

MIN_DURATION: Seconds = 0.03
MAX_DURATION: Seconds = 30
DETECTION_HOP = 80  # 5 ms
VOICING_WINDOW, ENERGY_WINDOW = 640, 256
ENERGY_BAND_HZ = (300, 3500)  # above a voice bar, and below most of a fricative
VOWEL_RANGE_DB = 12  # below the peak
# Periodicity stays below 0.13 in noise, and exceeds 0.28 in all of Hillenbrand's adult vowels.
MIN_PERIODICITY, MIN_PEAK_PERIODICITY = 0.14, 0.22
MEDIAN_FILTER_FRAMES = 7


def check_max_duration(name: str, duration: Seconds) -> None:
    if duration > MAX_DURATION:
        raise InputError(
            f"{name}: duration is {duration:.1f} s; the maximum for a vowel is {MAX_DURATION:g} s"
        )


def is_too_short(duration: Seconds) -> bool:
    return round(duration, 6) < MIN_DURATION


def is_audible(samples: Samples) -> bool:
    return len(samples) > 0 and bool(samples.var() > 10 ** (AUDIBLE_DB / 10))


def find_vowel(samples: Samples) -> Span | None:
    """Return the loudest voiced span of a word, or None for silence, noise and whispers."""
    if not is_audible(samples):
        return None
    padded = np.pad(samples - samples.mean(), VOICING_WINDOW // 2, mode="reflect")
    frames = torch.from_numpy(padded).unfold(0, VOICING_WINDOW, DETECTION_HOP)
    energy_db = _compute_energy_db(frames)
    is_loud = energy_db > energy_db.max() - 3 * VOWEL_RANGE_DB  # skipping the others saves time
    periodicity = np.zeros(len(frames), np.float32)
    periodicity[is_loud] = _compute_periodicity(frames[is_loud]).amax(dim=-1).numpy()
    periodicity = _apply_median_filter(periodicity)
    is_clearly_voiced = periodicity > MIN_PEAK_PERIODICITY
    if not is_clearly_voiced.any():
        return None

    voiced_energy_db = np.where(is_clearly_voiced, _apply_median_filter(energy_db), -np.inf)
    peak = voiced_energy_db.argmax()
    min_energy_db = voiced_energy_db[peak] - VOWEL_RANGE_DB
    excluded = np.flatnonzero((energy_db < min_energy_db) | (periodicity < MIN_PERIODICITY))
    start = DETECTION_HOP * (excluded[excluded < peak].max(initial=-1) + 1)
    end = min(DETECTION_HOP * excluded[excluded > peak].min(initial=len(frames)), len(samples))
    span = Span(int(start) / SAMPLE_RATE, int(end) / SAMPLE_RATE)
    return None if is_too_short(span.end - span.start) else span


def slice_samples(samples: Samples, span: Span) -> Samples:
    return samples[round(span.start * SAMPLE_RATE) : round(span.end * SAMPLE_RATE)]


def _compute_energy_db(frames: Tensor) -> NDArray[np.float32]:
    """Return the energy in `ENERGY_BAND_HZ` at the center of `[frames, VOICING_WINDOW]` frames."""
    centers = frames.narrow(1, (VOICING_WINDOW - ENERGY_WINDOW) // 2, ENERGY_WINDOW)
    power = compute_power_spectrum(centers, torch.hann_window(ENERGY_WINDOW), ENERGY_WINDOW)
    low_bin, high_bin = (round(hz * ENERGY_WINDOW / SAMPLE_RATE) for hz in ENERGY_BAND_HZ)
    return (10 * power[:, low_bin:high_bin].sum(dim=1).clamp_min(1e-20).log10()).numpy()


def _apply_median_filter(values: NDArray[np.float32]) -> NDArray[np.float32]:
    padded = torch.from_numpy(np.pad(values, MEDIAN_FILTER_FRAMES // 2, mode="edge"))
    return padded.unfold(0, MEDIAN_FILTER_FRAMES, 1).median(dim=1).values.numpy()


# Tokens

FRAME_TIMES = np.linspace(0.1, 0.9, 9)  # as fractions of the vowel's duration
SPECTRUM_WINDOW = 512  # 32 ms
BIN_WIDTH_HZ = SAMPLE_RATE / FFT_SIZE
BIN_FREQUENCIES = torch.arange(384) * BIN_WIDTH_HZ  # up to 6 kHz
HARMONIC_STD_HZ = 18  # of the Gaussian that approximates the window's main lobe
MIN_POWER = 1e-12  # relative to the token's peak
BATCH_SIZE = 128


class Tokens(NamedTuple):
    """A batch of vowel tokens, each analyzed at `FRAME_TIMES`."""

    spectra: Tensor
    """Power, `[tokens, times, bins]`, normalized to a peak of 1 in each token."""
    pitch: Tensor
    """Hz, `[tokens, times]`."""
    duration: Tensor
    """Seconds, `[tokens]`."""

    @property
    def token_count(self) -> int:
        return len(self.duration)

    @property
    def median_pitch(self) -> Tensor:
        return self.pitch.median(dim=1).values

    def select_rows(self, rows: Tensor | slice) -> "Tokens":
        return Tokens(*(field[rows] for field in self))

    def map_batches(self, function: Callable[["Tokens"], Tensor]) -> Tensor:
        """Return `function(self)`, computed in batches and without a concatenation's copy."""
        first_output = function(self.select_rows(slice(BATCH_SIZE)))
        output = first_output.new_empty(self.token_count, *first_output.shape[1:])
        output[:BATCH_SIZE] = first_output
        for start in range(BATCH_SIZE, self.token_count, BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            output[rows] = function(self.select_rows(rows))
        return output

    def compute_log_envelope(self, frequencies: Tensor) -> Tensor:
        """Return the log power at `frequencies` in Hz, `[tokens, times, frequencies]`.

        It is interpolated linearly between harmonics, because the spectrum between them carries
        no information on the vocal tract.
        """
        pitch = self.pitch[..., None]
        max_harmonic_count = int(BIN_FREQUENCIES[-1] / pitch.min())
        edge_bins = (torch.arange(max_harmonic_count + 1) + 0.5) * pitch / BIN_WIDTH_HZ
        # Summing from the weak high frequencies avoids cancellation in the differences.
        power_above = self.spectra.flip(-1).cumsum(-1).flip(-1)
        harmonic_power = -_interpolate_at(power_above, edge_bins + 0.5).diff()
        last_complete_index = (BIN_FREQUENCIES[-1] / pitch - 1.5).floor()
        harmonic_indices = (frequencies / pitch - 1).minimum(last_complete_index)
        return _interpolate_at(harmonic_power.clamp_min(MIN_POWER).log(), harmonic_indices)

    def convert_voice(self, median_pitch: Tensor, formant_scale: Tensor) -> "Tokens":
        """Return the tokens resynthesized at `median_pitch` Hz, with their formants scaled.

        Both arguments are `[tokens]`.
        """
        pitch = self.pitch * (median_pitch / self.median_pitch)[:, None]
        log_envelope = self.compute_log_envelope(BIN_FREQUENCIES / formant_scale[:, None, None])
        nearest_harmonic = (BIN_FREQUENCIES / pitch[..., None]).round().clamp_min(1)
        offset_hz = BIN_FREQUENCIES - nearest_harmonic * pitch[..., None]
        attenuation = ((offset_hz / HARMONIC_STD_HZ).square() / 2).clamp_max(8)
        return Tokens(_normalize_peak((log_envelope - attenuation).exp()), pitch, self.duration)


def extract_tokens(waveforms: Sequence[Samples]) -> Tokens:
    """Return a token for each waveform, which must be trimmed to its vowel."""
    frames = torch.from_numpy(np.stack([_extract_frames(samples) for samples in waveforms]))
    centers = frames.narrow(-1, (PITCH_WINDOW - SPECTRUM_WINDOW) // 2, SPECTRUM_WINDOW)
    centers = centers - centers.mean(dim=-1, keepdim=True)
    power = compute_power_spectrum(centers, torch.hann_window(SPECTRUM_WINDOW), FFT_SIZE)
    return Tokens(
        spectra=_normalize_peak(power[..., : len(BIN_FREQUENCIES)]),
        pitch=estimate_pitch(frames),
        duration=torch.tensor([len(samples) / SAMPLE_RATE for samples in waveforms]),
    )


def iterate_token_batches(waveforms: Iterable[Samples]) -> Iterator[Tokens]:
    iterator = iter(waveforms)
    while batch := list(islice(iterator, BATCH_SIZE)):
        yield extract_tokens(batch)


def concatenate_tokens(batches: Iterable[Tokens]) -> Tokens:
    return Tokens(*map(torch.cat, zip(*batches, strict=True)))


def load_token_batches(
    utterances: Sequence[Utterance], description: str
) -> tuple[list[Tokens], dict[Clip, str]]:
    """Return the tokens of the valid utterances, and the error message of each faulty clip."""
    faults: dict[Clip, str] = {}

    def iterate_waveforms() -> Iterator[Samples]:
        for utterance in iterate_with_progress(utterances, len(utterances), description):
            try:
                yield _read_vowel(utterance)
            except InputError as error:
                faults[utterance.clip] = str(error)

    return list(iterate_token_batches(iterate_waveforms())), faults


def _read_vowel(utterance: Utterance) -> Samples:
    """Return the samples of the utterance's span or, without one, of its detected vowel."""
    path, span = utterance.clip
    name = f"{path}, from {span.start:g} to {span.end:g} s" if span else str(path)
    check_max_duration(name, utterance.duration)
    if is_too_short(utterance.duration):
        raise InputError(
            f"{name}: duration is {utterance.duration:.3g} s; "
            f"the minimum for a vowel is {MIN_DURATION:g} s"
        )
    samples = read_audio(path, span)
    if not is_audible(samples):
        raise InputError(f"{name}: silent")
    if span:
        return samples
    if not (detected_span := find_vowel(samples)):
        raise InputError(f"{name}: no voiced segment; set the vowel's start and end")
    return slice_samples(samples, detected_span)


def _extract_frames(samples: Samples) -> Samples:
    """Return `[times, PITCH_WINDOW]` frames, shifted inward where they would exceed `samples`."""
    if (padding := PITCH_WINDOW - len(samples)) > 0:
        samples = np.pad(samples, (padding // 2, padding - padding // 2))
    starts = (FRAME_TIMES * len(samples) - PITCH_WINDOW / 2).clip(0, len(samples) - PITCH_WINDOW)
    return samples.take(starts.astype(np.int64)[:, None] + np.arange(PITCH_WINDOW))


def _normalize_peak(power: Tensor) -> Tensor:
    return power / power.amax(dim=(1, 2), keepdim=True).clamp_min(1e-30)


def _interpolate_at(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values` interpolated linearly at fractional `indices` of the last dimension."""
    indices = indices.clamp(0, values.shape[-1] - 1)
    lower = indices.long().clamp_max(values.shape[-1] - 2)
    return values.gather(-1, lower).lerp(values.gather(-1, lower + 1), indices - lower)


# Blocks of the paper's filter bank (Kang et al.)

PAPER_BAND_COUNT = 19
PAPER_FRAME_INDICES = [1, 4, 7]  # 20, 50 and 80% of the vowel


def compute_paper_edges() -> Tensor:
    """Return the 21 band edges of the paper's Table 2, in Hz. Band i spans edges i to i + 2."""
    even_edges = 1000 * (5.5 ** (torch.arange(11, dtype=torch.float64) / 10) - 1)
    return interpolate(even_edges[None, None], 21, mode="linear", align_corners=True)[0, 0]


def compute_paper_centers() -> Tensor:
    """Return the center frequencies in Hz, `[bands]`."""
    edges = compute_paper_edges()
    return (edges[:-2] + edges[2:]) / 2


@cache
def build_paper_filters() -> Tensor:
    """Return triangular filters of height 1, `[bins, bands]`."""
    centers = compute_paper_centers()
    half_widths = centers - compute_paper_edges()[:-2]
    return (1 - (BIN_FREQUENCIES[:, None] - centers).abs() / half_widths).clamp_min(0).float()


def compute_paper_blocks(tokens: Tokens, block_size: int) -> Tensor:
    """Return `[tokens, positions, 3 * block_size]` log energies, with zero mean in each frame."""
    energies = tokens.spectra[:, PAPER_FRAME_INDICES] @ build_paper_filters()
    blocks = energies.clamp_min(MIN_POWER).log().unfold(-1, block_size, 1)
    return (blocks - blocks.mean(dim=-1, keepdim=True)).transpose(1, 2).flatten(2)


# Blocks of the spectral envelope, on a logarithmic frequency axis

LOG_BAND_STEP = 0.025  # natural logarithm of the ratio between adjacent bands
ENVELOPE_POSITION_COUNT = 29
MAX_ENVELOPE_BLOCK_SIZE = 116  # the highest position then ends just below 6 kHz
REFERENCE_POSITION, REFERENCE_PITCH_HZ, REFERENCE_BAND_HZ = 8, 130, 200  # a typical male voice
FORMANT_PITCH_EXPONENT = 1 / 3  # across speakers, formants scale as pitch ** (1/3) (Miller 1989)
LOUDNESS_EXPONENT = 0.2  # unlike a logarithm, it gives the noise between formants little weight
DURATION_SCALE = 0.25  # matches the log duration's variance to that of the other features


def compute_envelope_frequencies(block_size: int) -> Tensor:
    """Return the frequency in Hz of each band that the blocks cover, `[bands]`."""
    bands = torch.arange(block_size + ENVELOPE_POSITION_COUNT - 1)
    return REFERENCE_BAND_HZ * ((bands - REFERENCE_POSITION) * LOG_BAND_STEP).exp()


def compute_envelope_blocks(
    tokens: Tokens, block_size: int, spectral_order: int, temporal_order: int
) -> Tensor:
    """Return `[tokens, positions, spectral_order * temporal_order + 1]` features.

    They are the block's DCT coefficients over frequency and time, followed by the log duration.
    """
    log_envelope = tokens.compute_log_envelope(compute_envelope_frequencies(block_size))
    loudness = (LOUDNESS_EXPONENT * log_envelope).exp()
    spectral_basis = create_dct(spectral_order + 1, block_size, "ortho")
    shifted_bases = [
        pad(spectral_basis, (0, 0, position, ENVELOPE_POSITION_COUNT - 1 - position))
        for position in range(ENVELOPE_POSITION_COUNT)
    ]
    coefficients = torch.tensordot(loudness, torch.stack(shifted_bases, dim=1), dims=1)
    coefficients = coefficients[..., 1:] / coefficients[..., :1]  # removes the gain
    temporal_basis = create_dct(temporal_order, len(FRAME_TIMES), "ortho")
    coefficients = torch.einsum("ntps,tm->npms", coefficients, temporal_basis).flatten(2)
    log_duration = DURATION_SCALE * tokens.duration.log()[:, None, None]
    return torch.cat([coefficients, log_duration.expand(-1, ENVELOPE_POSITION_COUNT, 1)], dim=2)


def estimate_position_from_pitch(tokens: Tokens) -> Tensor:
    """Return the fractional envelope position that is typical of each token's pitch, `[tokens]`."""
    log_pitch_ratio = tokens.median_pitch.log() - math.log(REFERENCE_PITCH_HZ)
    return REFERENCE_POSITION + FORMANT_PITCH_EXPONENT * log_pitch_ratio / LOG_BAND_STEP
