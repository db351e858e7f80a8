"""Scoring a trained model on another corpus, with the decision rule of its own test."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mtlspeech.corpora.corpus import Corpus, raise_for_faults
from mtlspeech.corpora.splits import Speaker
from mtlspeech.errors import InputError
from mtlspeech.inference.predictor import Predictor, load_model
from mtlspeech.models.model import find_seen_speakers
from mtlspeech.runs.results import RESULTS, Results, TaskResult
from mtlspeech.scoring.metrics import Statistics
from mtlspeech.utils.storage import read_record

LEVEL_DESCRIPTIONS = {"frame": "timed segments", "utterance": "one label for each utterance"}


class Evaluation(NamedTuple):
    result: TaskResult
    statistics: Statistics
    faults: Sequence[str]


def evaluate_corpus(
    run: str | os.PathLike[str],
    task: str,
    corpus: Corpus,
    skip_faulty: bool = False,
    device: str = "auto",
    trust_code: bool = False,
) -> Evaluation:
    """Score the speakers of `corpus` that the model has not seen."""
    predictor = load_model(run, device, trust_code, task)
    task_type = predictor.task_types[task]
    if corpus.level != task_type.level:
        raise InputError(
            f"{corpus.location}: has {LEVEL_DESCRIPTIONS[corpus.level]}, but {task} needs "
            f"{LEVEL_DESCRIPTIONS[task_type.level]}"
        )
    task_type.check_corpus(corpus)
    corpus, unmatched_classes = task_type.match_corpus(_drop_seen_speakers(corpus, predictor))
    references, outputs, faults = predictor.predict_corpus(corpus, task)
    corpus = corpus.drop_faulty_clips(faults)
    if not (skip_faulty and references):
        raise_for_faults(corpus.faults)
    if not any(reference.has_targets for reference in references):
        raise InputError(f"{corpus.location}: has no labelled frames")

    _, statistics, scores = task_type.score_outputs(references, outputs)
    notes = [f"{len(statistics.speakers)} speakers that the model did not learn from"]
    if predictor.is_synthetic:
        notes.append("the model learnt from synthetic speech")
    result = TaskResult.from_corpus(
        corpus,
        task_type,
        protocol=corpus.caveats + "; ".join(notes + task_type.list_caveats(corpus)),
        metric=_read_metric_name(Path(os.path.expanduser(run)), task) or task_type.default_metric,
        test=scores,
        utterances={"test": len(corpus.utterances)},
        untrained_classes=unmatched_classes,
    )
    return Evaluation(result, statistics, corpus.faults)


def _drop_seen_speakers(corpus: Corpus, predictor: Predictor) -> Corpus:
    seen = find_seen_speakers(corpus.utterances, predictor.corpora, predictor.recordings)
    utterances = tuple(u for u in corpus.utterances if Speaker.from_utterance(u) not in seen)
    if not utterances:
        raise InputError(f"{corpus.location}: the model was trained on every speaker here")
    reason = f"utterances by {len(seen)} speakers that the model learnt from"
    left_out = corpus.left_out + Counter({reason: len(corpus.utterances) - len(utterances)})
    return replace(corpus, utterances=utterances, left_out=left_out)


def _read_metric_name(run_directory: Path, task: str) -> str | None:
    """Return the run's `TASK.metric`, which a model directory alone does not have."""
    if not (path := run_directory / RESULTS).exists():
        return None
    result = read_record(path, Results).tasks.get(task)
    return result.metric if result else None
