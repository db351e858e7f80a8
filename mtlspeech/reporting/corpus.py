"""Corpus statistics: the tables of `describe`, and the one-line summary of `train`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table

from mtlspeech.corpora.corpus import SPLITS, Corpus, Utterance
from mtlspeech.corpora.splits import Partition, Speaker
from mtlspeech.tasks.data import Task
from mtlspeech.utils.console import build_table

MAX_LISTED_NAMES = 12


def render_corpus(corpus: Corpus, partition: Partition | str) -> Group:
    """Return the output of `describe`. A string `partition` is why the corpus has no splits."""
    renderables: list[RenderableType] = [*_render_overview(corpus)]
    for section in (
        _render_classes(corpus),
        _render_splits(corpus, partition),
        _render_published_counts(corpus),
        _render_exclusions(corpus),
    ):
        if lines := list(section):
            renderables += ["", *lines]
    return Group(*renderables)


def format_task_summary(task: Task) -> str:
    summary = format_corpus_summary(task.name, task.corpus, task.task_type.output_names)
    if task.task_type.has_frame_targets:
        summary += f"; {task.masked_fraction:.1%} of frames masked"
    return summary


def format_corpus_summary(task: str, corpus: Corpus, output_names: Sequence[str]) -> str:
    """Return one line with the counts of utterances, speakers, outputs and exclusions."""
    utterances = f"{_format_count(len(corpus.utterances), 'utterance')} of {corpus.name}"
    if corpus.partial:
        utterances += " (a partial copy)"
    speakers = _format_count(len(_list_speakers(corpus, corpus.utterances)), "speaker")
    if set(output_names) <= set(corpus.classes):
        outputs = f"{len(output_names)} classes"
    else:
        outputs = _format_count(len(output_names), "output")
    if not _has_segments(corpus):
        outputs += f" ({_join_names(output_names)})"
    notes = [f"{task}: {utterances}, {speakers}, {outputs}"]
    if corpus.left_out:
        reasons = [f"{count:,} {reason}" for reason, count in corpus.left_out.most_common()]
        notes.append(f"left out {_join_names(reasons)}")
    ids = Counter(speaker.id for speaker in set(map(Speaker.from_utterance, corpus.utterances)))
    if duplicate_count := sum(count > 1 for count in ids.values()):
        notes.append(
            f"{_format_count(duplicate_count, 'speaker id')} in two corpora, treated as different "
            "speakers unless they share a file or a `corpus` column"
        )
    return "; ".join(notes)


def _render_overview(corpus: Corpus) -> Iterator[str]:
    utterances, speakers = corpus.utterances, _list_speakers(corpus, corpus.utterances)
    yield f"{corpus.name}: {corpus.location}{' (synthetic speech)' if corpus.synthetic else ''}"
    yield (
        f"{_format_count(len(utterances), 'utterance')}, {_format_hours(utterances)} hours, "
        f"{_format_count(len(speakers), 'speaker')}"
    )
    yield f"Speakers: {_join_names(speakers)}"
    memberships = {(Speaker.from_utterance(u), u.group) for u in utterances if u.group}
    if group_sizes := sorted(Counter(group for _, group in memberships).items()):
        yield f"Groups: {_join_names([f'{size} {group}' for group, size in group_sizes])}"
    yield f"Licence: {'; '.join(sorted(set(corpus.licences.values())))}"


def _render_classes(corpus: Corpus) -> Iterator[RenderableType]:
    """Yield each class's count, and its share of the utterances or of the labelled time."""
    if not corpus.classes:
        return
    counts: Counter[str] = Counter()
    weights: dict[str, float] = defaultdict(float)
    for utterance in corpus.utterances:
        items = [(s.label, s.end - s.start) for s in utterance.segments] or [(utterance.label, 1)]
        for label, weight in items:
            if label is not None:
                counts[label] += 1
                weights[label] += weight
    total, has_segments = sum(weights.values()) or 1, _has_segments(corpus)
    rows = ((name, f"{counts[name]:,}", f"{weights[name] / total:.1%}") for name in corpus.classes)
    yield _render_table(("class", "segments" if has_segments else "utterances", "share"), rows)
    majority = max(corpus.classes, key=weights.__getitem__)
    yield (
        f"{len(corpus.classes)} classes. The majority class is {majority}, "
        f"with {weights[majority] / total:.1%} of the {'time' if has_segments else 'utterances'}."
    )
    if has_segments:
        masked = max(0, 1 - total / sum(utterance.duration for utterance in corpus.utterances))
        yield f"{masked:.1%} of the audio has no label, and is excluded from training and scoring."


def _render_splits(corpus: Corpus, partition: Partition | str) -> Iterator[RenderableType]:
    if isinstance(partition, str):
        yield f"No splits: {partition}"
        return
    rows = []
    for split in SPLITS:
        assignments = zip(corpus.utterances, partition.splits, strict=True)
        utterances = [utterance for utterance, split_name in assignments if split_name == split]
        speakers = _list_speakers(corpus, utterances)
        rows.append(
            (split, f"{len(utterances):,}", _format_hours(utterances), f"{len(speakers):,}")
        )
    yield _render_table(("split", "utterances", "hours", "speakers"), rows)
    yield f"Protocol: {partition.protocol}"


def _render_published_counts(corpus: Corpus) -> Iterator[RenderableType]:
    if not corpus.counts:
        return
    rows = ((name, *(f"{count:,}" for count in counts)) for name, counts in corpus.counts.items())
    yield _render_table(("utterances", "found", "published"), rows)
    if corpus.partial:
        yield "This is a partial copy."
    elif any(actual > published for actual, published in corpus.counts.values()):
        yield "The counts exceed the published ones."
    else:
        yield "The counts match the published ones."


def _render_exclusions(corpus: Corpus) -> Iterator[RenderableType]:
    if not corpus.left_out:
        yield "Nothing was left out."
        return
    rows = ((reason, f"{count:,}") for reason, count in corpus.left_out.most_common())
    yield _render_table(("left out", "count"), rows)
    yield from (f"Skipped {fault}" for fault in corpus.faults)


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = build_table()
    for index, heading in enumerate(header):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _has_segments(corpus: Corpus) -> bool:
    return any(utterance.segments for utterance in corpus.utterances)


def _list_speakers(corpus: Corpus, utterances: Iterable[Utterance]) -> list[str]:
    return sorted({corpus.qualify_name(utterance, utterance.speaker) for utterance in utterances})


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_hours(utterances: Iterable[Utterance]) -> str:
    hours = sum(utterance.duration for utterance in utterances) / 3600
    return f"{hours:.2f}" if hours >= 0.01 else f"{hours:.4f}"


def _join_names(names: Sequence[str]) -> str:
    listed = ", ".join(names[:MAX_LISTED_NAMES])
    return f"{listed}, ..." if len(names) > MAX_LISTED_NAMES else listed
