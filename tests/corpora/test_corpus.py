import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from mtlspeech.corpora.corpus import (
    MAX_CLASSES,
    Corpus,
    Span,
    Utterance,
    check_classes,
    pool_corpora,
)
from mtlspeech.errors import InputError
from tests.helpers import write_text


def build_corpus(name, labels, level="utterance"):
    utterances = (Utterance(name, label, Path("a.wav"), "ann", label) for label in labels)
    return Corpus(name, level, tuple(utterances), name)


def test_digest_has_the_stored_format_and_covers_only_the_requested_annotations(tmp_path):
    utterance = Utterance("c", "1", write_text(tmp_path / "a", "x"), "ann", "sad", span=Span(0, 1))
    young, old = (
        Corpus("c", "utterance", (replace(utterance, annotations={"age": age, "text": "a"}),), "c")
        for age in ("20", "70")
    )
    record = [hashlib.sha256(b"x").hexdigest(), "ann", "sad", [], [0, 1], None, None, None]
    expected = hashlib.sha256(json.dumps([[record]]).encode()).hexdigest()[:20]
    assert young.compute_digest() == old.compute_digest() == expected
    assert young.compute_digest(["text"]) == old.compute_digest(["text"])
    assert young.compute_digest(["Age"]) != old.compute_digest(["Age"])


def test_class_limit_is_enforced():
    check_classes(build_corpus("c", map(str, range(MAX_CLASSES))))
    with pytest.raises(InputError, match="2,001 different labels; the limit is 2,000"):
        check_classes(build_corpus("c", map(str, range(MAX_CLASSES + 1))))


def test_confusable_labels_are_rejected_only_at_utterance_level():
    pooled = pool_corpora([build_corpus("c", ["s"]), build_corpus("d", ["S"])])
    with pytest.raises(InputError, match="c and d: the labels 'S' and 's' differ only in case"):
        check_classes(pooled)
    check_classes(replace(pooled, level="frame"))
