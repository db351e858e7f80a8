import math

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

from mtlspeech.vowels import matchers
from mtlspeech.vowels.features import Tokens, build_paper_filters, extract_tokens
from mtlspeech.vowels.matchers import (
    GaussianMatcher,
    ParzenMatcher,
    TrainingBlocks,
    compute_moments,
)
from mtlspeech.vowels.model import LabeledTokens, PaperDesign, PatternBlockNetwork, train_network
from mtlspeech.vowels.training import SearchSpace, select_design
from tests.vowels.helpers import synthesize_vowel

CLASS_COUNT = 3
LABELS = torch.arange(24) % CLASS_COUNT
SPEAKERS = torch.arange(24) // 6
KERNEL_WIDTH = 0.8


def sample_normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def build_design(**overrides):
    defaults = {"block": 15, "kernel_width": 1, "anti_reinforcement": 0, "first_position": 0}
    return PaperDesign(**{"name": "psnn", "rounds": 1} | defaults | overrides)


def build_parzen_matcher(reinforced, rejected, anti_reinforcement):
    training_blocks = TrainingBlocks(reinforced, LABELS, SPEAKERS)
    return ParzenMatcher(training_blocks, rejected, CLASS_COUNT, KERNEL_WIDTH, anti_reinforcement)


def compute_reference_density(block, centers):
    """Return the mean Gaussian kernel between `block` and `[..., features]` centers."""
    distances = [math.dist(block, center) for center in centers.flatten(0, -2).tolist()]
    return np.mean([math.exp(-(distance**2) / (2 * KERNEL_WIDTH**2)) for distance in distances])


def build_pattern_tokens(position, seed):
    """Return tokens with their class's 15-band pattern at `position`, and four flat bands."""
    log_energies = torch.zeros(24, 19)
    log_energies[:, position : position + 15] = sample_normal(CLASS_COUNT, 15, seed=9)[LABELS]
    log_energies += 0.05 * sample_normal(24, 19, seed=seed)
    spectra = log_energies.double().exp() @ torch.linalg.pinv(build_paper_filters().double())
    return Tokens(spectra.float()[:, None].repeat(1, 9, 1), torch.ones(24, 9), torch.ones(24))


def train_on_tokens(design, tokens):
    return train_network(design, LabeledTokens(tokens, LABELS, SPEAKERS), CLASS_COUNT, seed=0)


@pytest.mark.parametrize("held_out_speakers", [None, SPEAKERS[::5]])
def test_parzen_matcher_equals_reference_density(held_out_speakers, monkeypatch):
    monkeypatch.setattr(matchers, "MAX_KERNELS_PER_BATCH", 40)
    reinforced, queries = sample_normal(24, 1, 6), sample_normal(5, 2, 6, seed=1)
    matcher = build_parzen_matcher(reinforced, sample_normal(24, 2, 6), anti_reinforcement=0)
    for (token, position, label), score in np.ndenumerate(matcher(queries, held_out_speakers)):
        is_included = label == LABELS
        if held_out_speakers is not None:
            is_included &= held_out_speakers[token] != SPEAKERS
        expected = compute_reference_density(queries[token, position], reinforced[is_included])
        assert math.exp(score) == pytest.approx(expected, rel=1e-4)


def test_anti_reinforcement_matches_documented_formula():
    reinforced, rejected = sample_normal(24, 1, 6), sample_normal(24, 2, 6, seed=2)
    queries = sample_normal(5, 1, 6, seed=1)
    log_scores = build_parzen_matcher(reinforced, rejected, anti_reinforcement=2.5)(queries)
    class_masks = [label == LABELS for label in range(CLASS_COUNT)]
    for query, actual in zip(queries[:, 0], log_scores[:, 0].exp().numpy(), strict=True):
        density, rejected_density = (
            np.array([compute_reference_density(query, centers[mask]) for mask in class_masks])
            for centers in (reinforced, rejected)
        )
        expected = density * density.sum() / (density.sum() + 2.5 * rejected_density.sum())
        assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("position", range(5))
def test_psnn_recognizes_shifted_pattern(position):
    network = train_on_tokens(build_design(anti_reinforcement=1), build_pattern_tokens(0, seed=0))
    output = network(build_pattern_tokens(position, seed=1))
    assert output.logits.argmax(dim=1).tolist() == LABELS.tolist()
    assert set(output.positions.tolist()) == {position}


def test_pnn_recognizes_only_unshifted_pattern():
    network = train_on_tokens(build_design(name="pnn", block=19), build_pattern_tokens(0, seed=0))
    outputs = [network(build_pattern_tokens(position, seed=1)) for position in range(5)]
    accuracies = [(output.logits.argmax(dim=1) == LABELS).float().mean() for output in outputs]
    assert accuracies[0] == 1
    assert np.mean(accuracies[1:]) < 0.5


def test_training_reinforces_winning_block_and_rejects_others():
    """The last speaker's patterns are at position 3, and training starts at position 0."""
    tokens = build_pattern_tokens(0, seed=0)
    tokens.spectra[SPEAKERS == 3] = build_pattern_tokens(3, seed=0).spectra[SPEAKERS == 3]
    network = train_on_tokens(build_design(anti_reinforcement=1), tokens)
    blocks = network.design.compute_blocks(tokens)
    assert torch.equal(network.matcher.reinforced.blocks[0, 0], blocks[0, 0])
    assert torch.equal(network.matcher.reinforced.blocks[-1, 0], blocks[-1, 3])
    assert torch.equal(network.matcher.rejected[-1], blocks[-1, [0, 1, 2, 4]])

    baseline = train_on_tokens(build_design(anti_reinforcement=0), tokens)
    penalties = (baseline.compute_scores(tokens) - network.compute_scores(tokens))[0, :, 0]
    assert penalties[0] == pytest.approx(0, abs=1e-3)
    assert penalties[1:].min() > 5


def test_gaussian_matcher_equals_scipy_with_shrunk_covariance(monkeypatch):
    monkeypatch.setattr(matchers, "MIN_DURATION_DENSITY", 1e-300)
    blocks, queries = sample_normal(24, 1, 4), sample_normal(5, 2, 4, seed=1)
    actual = GaussianMatcher(compute_moments(blocks, LABELS, CLASS_COUNT))(queries)
    class_blocks = [blocks[label == LABELS, 0].numpy() for label in range(CLASS_COUNT)]
    covariances = [np.cov(rows.T, bias=True) for rows in class_blocks]
    pooled = np.mean(covariances, axis=0)
    pooled += 0.02 * pooled.diagonal().mean() * np.eye(4)
    for label, rows in enumerate(class_blocks):
        covariance = (8 * covariances[label] + 150 * pooled) / 158
        normal = multivariate_normal(rows.mean(axis=0), covariance)
        expected = normal.logpdf(queries.numpy()) + 2 * math.log(2 * math.pi)
        assert actual[..., label].numpy() == pytest.approx(expected, abs=1e-3)


def test_gaussian_matcher_ignores_outlier_duration():
    blocks, queries = sample_normal(24, 1, 4), sample_normal(1, 1, 4, seed=1).repeat(2, 1, 1)
    blocks[:, 0, -1] += LABELS
    queries[:, 0, -1] = torch.tensor([-30, 30])
    short, sustained = GaussianMatcher(compute_moments(blocks, LABELS, CLASS_COUNT))(queries)
    torch.testing.assert_close(short, sustained)


def test_holding_out_speaker_equals_training_without_speaker():
    blocks, is_held_out = sample_normal(24, 2, 4), SPEAKERS == 2
    matcher = GaussianMatcher(
        compute_moments(blocks, LABELS, CLASS_COUNT), TrainingBlocks(blocks, LABELS, SPEAKERS)
    )
    moments = compute_moments(blocks[~is_held_out], LABELS[~is_held_out], CLASS_COUNT)
    expected = GaussianMatcher(moments)(blocks[is_held_out])
    torch.testing.assert_close(matcher(blocks, SPEAKERS)[is_held_out], expected)


def test_speaker_position_overrides_outlier_token():
    scores = torch.full((3, 2, 2), -9.0)  # `[tokens, positions, classes]`
    scores[:2, 0, 0] = scores[2, 1, 1] = 0
    scores[2, 0, 0] = -1
    network = PatternBlockNetwork(build_design(), matcher=None)
    by_token = network.select_positions(scores)
    by_speaker = network.select_positions(scores, speakers=torch.zeros(3).long())
    assert (by_token.positions[2], by_token.logits[2].argmax()) == (1, 1)
    assert (by_speaker.positions[2], by_speaker.logits[2].argmax()) == (0, 0)


def test_select_design_prefers_block_size_that_allows_shifts():
    formants = np.array([(500, 1000, 2400), (650, 1300, 2400), (400, 1900, 2500)])
    waveforms = [
        synthesize_vowel(110 + 3 * speaker, formants[label] * (1 + speaker / 100))
        for label, speaker in zip(LABELS, SPEAKERS.tolist(), strict=True)
    ]
    data = LabeledTokens(extract_tokens(waveforms), LABELS, SPEAKERS)
    search_space = SearchSpace(build_design().model_dump() | {"block": [16, 19]})
    assert search_space.initial_design.block == 19
    assert select_design(search_space, data, CLASS_COUNT, seed=0).block == 16
