"""Each augmentation, with the random sources of both a CPU and a GPU."""

import numpy as np
import pytest
import torch

from mtlspeech.config import AugmentConfig
from mtlspeech.training.augmentation import Augmenter, DeviceRandomSource
from mtlspeech.utils.devices import CPU
from tests.helpers import MSPEC

LAYOUT = MSPEC.model_copy(update={"delta_frames": 0}).layout
FEATURE_STD = np.linspace(1, 3, LAYOUT.size)


@pytest.fixture(params=["numpy", "device"])
def build_augmenter(request):
    def build_seeded_augmenter(**amounts):
        augmenter = Augmenter(AugmentConfig(**{"share": 1} | amounts), LAYOUT, FEATURE_STD, CPU)
        if request.param == "device":
            augmenter.random = DeviceRandomSource(CPU)
        augmenter.random.set_seed([0])
        return augmenter

    return build_seeded_augmenter


def generate_peaks():
    """Return spectra with a peak near 1,700 Hz, where a band is about 8% of its frequency."""
    peaks = torch.zeros(200, 5, LAYOUT.size)
    peaks[..., 20] = 9
    return peaks


def test_defaults_change_nothing(build_augmenter):
    assert torch.equal(build_augmenter().augment_features(generate_peaks()), generate_peaks())


def test_gain_is_uniform_within_a_chunk_and_applies_to_a_share_of_chunks(build_augmenter):
    augmented = build_augmenter(gain_db=6, share=0.5).augment_features(generate_peaks())
    decibels = 10 * (augmented - generate_peaks()).exp().log10()
    assert decibels.flatten(1).std(dim=1).max() < 1e-4
    assert -6.001 <= decibels.min() < -5.5
    assert 1 < decibels.max() <= 1.501
    assert decibels[:, 0, 0].count_nonzero() == 100


def test_warp_moves_a_peak_to_nearby_bands(build_augmenter):
    warped = build_augmenter(warp=0.2).augment_features(generate_peaks())[:, 0]
    peak_bands = set(warped[warped.amax(dim=1) > 0].argmax(dim=1).tolist())
    assert peak_bands <= set(range(16, 25))
    assert len(peak_bands) > 4


def test_two_masks_cover_at_most_masked_bands_each(build_augmenter):
    ramps = torch.arange(200.0)[:, None, None].expand(-1, 5, LAYOUT.size)
    masked = build_augmenter(masked_bands=4).augment_features(ramps.clone())
    assert 5 < (masked != ramps)[:, 0].sum(dim=1).max() <= 8


def test_jitter_scales_with_each_features_standard_deviation(build_augmenter):
    noise = build_augmenter(jitter=0.5).augment_features(torch.ones(50, 100, LAYOUT.size)) - 1
    np.testing.assert_allclose(noise.std(dim=(0, 1)), 0.5 * FEATURE_STD, rtol=0.03)
    assert abs(noise.mean()) < 0.01


def test_reordering_moves_complete_segments_with_their_targets(build_augmenter):
    targets = torch.arange(20).repeat_interleave(5).view(4, 25)
    rows = torch.arange(100).view(4, 25, 1)
    reordered_rows, reordered_targets = build_augmenter(reorder=0.5).reorder_segments(rows, targets)
    assert torch.equal(reordered_rows[..., 0] // 5, reordered_targets)
    assert torch.equal(reordered_rows % 5, rows % 5)
    assert 5 < (reordered_rows.flatten().diff() != 1).sum() < 19
    assert len(reordered_rows.unique()) == 100
