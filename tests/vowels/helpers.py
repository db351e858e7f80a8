import numpy as np
from scipy.signal import lfilter

SAMPLE_RATE = 16_000


def synthesize_vowel(pitch, formants, seconds=0.25):
    """Return a sawtooth filtered by formant resonators, independent of the demo's synthesizer."""
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    harmonics = np.arange(1, 7000 // pitch)[:, None]
    samples = (np.sin(2 * np.pi * pitch * harmonics * time) / harmonics).sum(axis=0)
    pole_radius = np.exp(-np.pi * 90 / SAMPLE_RATE)  # a bandwidth of 90 Hz
    for formant in formants:
        pole_angle = 2 * np.pi * formant / SAMPLE_RATE
        samples = lfilter([1], [1, -2 * pole_radius * np.cos(pole_angle), pole_radius**2], samples)
    return (0.3 * samples / np.abs(samples).max()).astype(np.float32)
