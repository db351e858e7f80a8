import numpy as np
import pytest
import torch

from mtlspeech.vowels.features import (
    BIN_FREQUENCIES,
    LOG_BAND_STEP,
    build_paper_filters,
    compute_envelope_blocks,
    compute_paper_blocks,
    compute_paper_centers,
    compute_paper_edges,
    extract_tokens,
    find_vowel,
)
from tests.helpers import generate_noise
from tests.vowels.helpers import SAMPLE_RATE, synthesize_vowel

FORMANTS = np.array([730, 1090, 2440])  # /a/
# The low edge, center and high edge in Hz, by band number, from Table 2 of Kang et al.
PAPER_BANDS = {
    1: (0, 92.93389, 185.86779),
    2: (92.93389, 194.50449, 296.075084),
    4: (296.075084, 416.524382, 536.97368),
    10: (1161.419018, 1362.28809, 1563.157169),
    19: (3637.953825, 4068.976913, 4500),
}


@pytest.mark.parametrize(("band", "expected"), PAPER_BANDS.items())
def test_filter_bank_matches_paper_table(band, expected):
    edges, centers = compute_paper_edges(), compute_paper_centers()
    actual = [edges[band - 1], centers[band - 1], edges[band + 1]]
    assert actual == pytest.approx(expected, abs=0.01)
    triangle = np.interp(BIN_FREQUENCIES, expected, [0, 1, 0])
    assert build_paper_filters()[:, band - 1].numpy() == pytest.approx(triangle, abs=1e-3)


@pytest.mark.parametrize("pitch", [80, 125, 220, 330, 450])
@pytest.mark.parametrize("formants", [FORMANTS, (270, 2290, 3010), (440, 1020, 2240)])
def test_pitch_estimate_is_robust_to_formant_on_harmonic(pitch, formants):
    tokens = extract_tokens([synthesize_vowel(pitch, formants)])
    assert tokens.pitch.numpy() == pytest.approx(pitch, rel=0.02)


def test_blocks_are_invariant_to_gain():
    samples = synthesize_vowel(120, FORMANTS)
    tokens = extract_tokens([samples, 0.01 * samples])
    for blocks in (compute_paper_blocks(tokens, 16), compute_envelope_blocks(tokens, 100, 12, 3)):
        torch.testing.assert_close(blocks[0], blocks[1], atol=1e-3, rtol=0)


def test_frequency_scaling_shifts_envelope_position():
    position, shift = 8, 6
    scale = np.exp(shift * LOG_BAND_STEP)
    waveforms = [synthesize_vowel(110, FORMANTS), synthesize_vowel(110 * scale, FORMANTS * scale)]
    original, scaled = compute_envelope_blocks(extract_tokens(waveforms), 100, 12, 1)
    assert (scaled - original[position]).norm(dim=1).argmin() == position + shift


def test_convert_voice_approximates_target_voice():
    source = extract_tokens([synthesize_vowel(110, FORMANTS)])
    target = extract_tokens([synthesize_vowel(260, 1.3 * FORMANTS)])
    converted = source.convert_voice(torch.tensor([260.0]), formant_scale=torch.tensor([1.3]))
    before, after, expected = (
        compute_envelope_blocks(tokens, 100, 12, 1) for tokens in (source, converted, target)
    )
    assert (after - expected).norm() < 0.4 * (before - expected).norm()


@pytest.mark.parametrize("gain", [1, 0.02])
def test_find_vowel_excludes_equally_loud_noise(gain):
    vowel = synthesize_vowel(200, FORMANTS, seconds=0.3)
    samples = np.concatenate([generate_noise(0.2), vowel, np.zeros(1600), generate_noise(0.1)])
    assert find_vowel((gain * samples).astype(np.float32)) == pytest.approx((0.2, 0.5), abs=0.025)


@pytest.mark.parametrize(
    "samples",
    [np.zeros(SAMPLE_RATE), np.full(SAMPLE_RATE, 0.2), generate_noise(2), generate_noise(0.001)],
    ids=["silence", "dc_offset", "noise", "short_noise"],
)
def test_find_vowel_returns_none_without_voicing(samples):
    assert find_vowel(samples.astype(np.float32)) is None
