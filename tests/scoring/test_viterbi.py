from itertools import groupby, pairwise, product

import numpy as np
import pytest

from mtlspeech.scoring import viterbi
from mtlspeech.scoring.viterbi import (
    MAX_DURATION_FRAMES,
    DecoderWeights,
    PhoneCounts,
    ViterbiDecoder,
    compute_error_rate,
    merge_repeats,
    tune_decoder,
)


def generate_labels(rng, phone_count, class_count=5):
    """Return frame labels in which adjacent phones differ, and 5% of phones are very long."""
    phones = np.cumsum(rng.integers(1, class_count, phone_count)) % class_count
    durations = rng.choice([4, 6, 9, 12, 70], phone_count, p=[0.3, 0.3, 0.2, 0.15, 0.05])
    return np.repeat(phones, durations)


def generate_posteriors(rng, labels, class_count=5, margin=2.0):
    """Return the softmax of unit noise, with `margin` added to each frame's true class."""
    logits = margin * np.eye(class_count)[labels] + rng.normal(size=(len(labels), class_count))
    return (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)).astype(np.float32)


def build_decoder(rng, class_count=5, **weights):
    labels = generate_labels(rng, 400, class_count)
    counts = PhoneCounts.from_labels(labels, np.array([len(labels)]), class_count)
    return ViterbiDecoder(counts, DecoderWeights(**weights))


def score_path(decoder, posteriors, path):
    """Return the log score of one path, summed term by term."""
    runs = [(phone, len(list(frames))) for phone, frames in groupby(path)]
    phones = [phone for phone, _ in runs]
    return (
        sum(np.log(posteriors[t, c]) - decoder.prior_scores[c] for t, c in enumerate(path))
        + sum(decoder.duration_scores[phone, length - 1] for phone, length in runs)
        + sum(decoder.transition_scores[pair] for pair in pairwise(phones))
    )


def test_counts_do_not_cross_utterance_boundaries():
    labels = np.array([0, 0, 1, 1, 1, 1, 0] + [0] * 30)
    counts = PhoneCounts.from_labels(labels, np.array([3, 4, 0, 30]), 2)
    assert counts.bigram.tolist() == [[0, 1], [1, 0]]
    expected_indices = [[0, 0], [0, 1], [0, MAX_DURATION_FRAMES - 1], [1, 0], [1, 2]]
    assert np.argwhere(counts.durations).tolist() == expected_indices
    assert counts.frames.tolist() == [33, 4]


@pytest.mark.parametrize("seed", range(6))
def test_decoding_matches_exhaustive_search(seed, monkeypatch):
    monkeypatch.setattr(viterbi, "MAX_DURATION_FRAMES", 3)  # so that short inputs reach the tail
    rng = np.random.default_rng(seed)
    decoder = build_decoder(rng, 3, bigram=1, duration=0.7, bonus=seed - 2)
    lengths = (7, 1, 4, 5, 5, 6, 3, 0, 5, 5, 2)  # enough for the vectorized backtrace
    batch = [generate_posteriors(rng, rng.integers(3, size=n), 3, margin=1) for n in lengths]
    for posteriors, path in zip(batch, decoder.decode(batch), strict=True):
        all_paths = product(range(3), repeat=len(posteriors))
        assert tuple(path) == max(all_paths, key=lambda p: score_path(decoder, posteriors, p))


def test_paths_do_not_depend_on_batches_or_threads(monkeypatch):
    monkeypatch.setattr(viterbi, "MAX_STEP_ELEMENTS", 2000)  # 16 utterances
    monkeypatch.setattr(viterbi, "get_worker_count", lambda: 3)
    rng = np.random.default_rng(0)
    decoder = build_decoder(rng)
    batch = [generate_posteriors(rng, generate_labels(rng, n), margin=1) for n in range(1, 41)]
    for posteriors, path in zip(batch, decoder.decode(batch), strict=True):
        np.testing.assert_array_equal(path, decoder.decode([posteriors])[0])


def test_duration_scores_are_log_probabilities():
    duration_scores = build_decoder(np.random.default_rng(0), duration=1).duration_scores
    np.testing.assert_allclose(np.exp(duration_scores).sum(axis=1), 1, atol=1e-4)


def test_chunking_does_not_change_the_path(monkeypatch):
    rng = np.random.default_rng(0)
    posteriors = generate_posteriors(rng, generate_labels(rng, 700))
    assert len(posteriors) > 3 * viterbi.CHUNK_FRAMES
    chunked_paths = build_decoder(np.random.default_rng(1)).decode([posteriors])
    monkeypatch.setattr(viterbi, "CHUNK_FRAMES", len(posteriors))
    expected_paths = build_decoder(np.random.default_rng(1)).decode([posteriors])
    np.testing.assert_array_equal(chunked_paths, expected_paths)


def test_tuning_recovers_planted_phones_from_noisy_posteriors():
    rng = np.random.default_rng(0)
    labels = [generate_labels(rng, 20) for _ in range(40)]
    posteriors = [generate_posteriors(rng, path) for path in labels]
    references = list(map(merge_repeats, labels))
    decoder = tune_decoder(build_decoder(rng).counts, posteriors[:20], references[:20])
    decoded = list(map(merge_repeats, decoder.decode(posteriors[20:])))
    greedy = [merge_repeats(utterance.argmax(axis=1)) for utterance in posteriors[20:]]
    assert compute_error_rate(references[20:], decoded) < 0.05
    assert compute_error_rate(references[20:], greedy) > 1


def test_tuning_matches_decoding_each_candidate_separately():
    rng = np.random.default_rng(2)
    counts, labels = build_decoder(rng).counts, [generate_labels(rng, 12) for _ in range(10)]
    posteriors = [generate_posteriors(rng, path, margin=0.8) for path in labels]
    references = list(map(merge_repeats, labels))

    def evaluate_weights(weights):
        paths = ViterbiDecoder(counts, weights).decode(posteriors)
        return compute_error_rate(references, list(map(merge_repeats, paths)))

    expected = DecoderWeights()
    for name, values in list(viterbi.CANDIDATE_WEIGHTS.items()) * viterbi.TUNING_ROUNDS:
        candidates = [expected.model_copy(update={name: value}) for value in values]
        expected = min(expected, *candidates, key=evaluate_weights)
    assert expected != DecoderWeights()
    assert tune_decoder(counts, posteriors, references).weights == expected


def test_error_rate_is_pooled_over_reference_phones():
    assert compute_error_rate([[1, 2, 3, 3], [4]], [[1, 9, 3], [4, 5, 6]]) == 4 / 5
