"""The content of a report, as sections of plain text and tables."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mtlspeech.corpora.corpus import Split
from mtlspeech.reporting.comparisons import (
    BASELINE,
    DROPOUT,
    SHARING,
    SHARING_AND_DROPOUT,
    Comparisons,
    DropoutControl,
    Pair,
    compare_with_baselines,
    compare_with_counterparts,
    format_counterpart_commands,
    get_sharing_override,
    is_outdated,
)
from mtlspeech.reporting.systems import TASK_MEAN, System, build_systems, estimate_by_column
from mtlspeech.reporting.tables import (
    describe_protocols,
    format_heading,
    format_score,
    format_title_unit,
    is_percentage,
)
from mtlspeech.runs.directory import find_runs
from mtlspeech.runs.results import TaskResult, get_result_type
from mtlspeech.scoring.intervals import MIN_SPEAKERS, Estimate, RunStatistics, estimate_metric
from mtlspeech.scoring.metrics import Statistics

MAX_SCORE_COLUMNS = 8


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str] = ()
    """A heading can have two lines."""
    rows: Sequence[Sequence[str]] = ()
    numeric_columns: Collection[int] = ()
    notes: Sequence[str] = ()
    commands: Sequence[str] = ()
    show_in_terminal: bool = True


@dataclass(frozen=True)
class Report:
    split: Split
    systems: list[System]
    comparisons: Comparisons
    unfinished_runs: Mapping[Path, str]
    """The status of each run directory without results."""

    @classmethod
    def from_directories(
        cls, directories: Sequence[Path], split: Split = "test", baseline: Sequence[str] = ()
    ) -> "Report":
        """Read the runs under `directories`. `baseline` has `key=value` filters."""
        runs, unfinished_runs = find_runs(directories)
        systems = build_systems(runs, split)
        if baseline and systems:
            return cls(split, systems, compare_with_baselines(systems, baseline), unfinished_runs)
        return cls(split, systems, compare_with_counterparts(systems), unfinished_runs)

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(task for system in self.systems for task in system.tasks))

    @cached_property
    def summary(self) -> list[Section]:
        """The main scores and the verdicts, which a sweep prints when it ends."""
        sections = [_build_main_section(self)] if self.systems else []
        if self.comparisons.pairs:
            sections.append(_build_verdict_section(self.comparisons))
        if self.comparisons.controls:
            sections.append(_build_control_section(self.comparisons.controls))
        if self.comparisons.unpaired_systems:
            sections.append(_build_counterpart_section(self.comparisons.unpaired_systems))
        if self.unfinished_runs:
            notes = [f"{path}: {status}" for path, status in self.unfinished_runs.items()]
            sections.append(Section("Jobs without results", notes=notes))
        return sections

    @cached_property
    def details(self) -> list[Section]:
        """Every metric of each task, overall and by class or target."""
        return [
            section for task in self.tasks for section in _build_task_sections(task, self.systems)
        ]


def build_evaluation_sections(
    task: str, result: TaskResult, statistics: Statistics
) -> list[Section]:
    """Return the table that `evaluate` prints: every metric, overall and by class or target."""
    task_type, columns = get_result_type(result), statistics.columns
    runs = [RunStatistics(0, 0, statistics.speakers, statistics.sums)]
    scores = {
        metric.label: estimate_metric(runs, metric)
        for metric in task_type.get_metrics(columns).values()
    }
    for metric in task_type.column_metrics.values():
        for column, score in estimate_by_column(runs, metric, columns).items():
            scores[f"{metric.label} of {column}"] = score
    metrics = [score.metric for score in scores.values()]
    rows = [
        [format_heading(label, score.metric, metrics), format_estimate(score)]
        for label, score in scores.items()
    ]
    notes = [f"{result.utterances['test']:,} utterances of {result.corpus}; {result.protocol}."]
    notes += [f"Left out {count:,} {reason}." for reason, count in result.left_out.items()]
    if len(statistics.speakers) < MIN_SPEAKERS:
        notes.append(f"An interval needs {MIN_SPEAKERS} speakers.")
    header = ["score", "%" if is_percentage(*metrics) else "value"]
    return [Section(f"{task}, with 95% intervals over speakers", header, rows, [1], notes)]


def format_estimate(estimate: Estimate | None) -> str:
    """Return text such as `61.2 ±2.7`. A gain has a sign, and None gives an empty cell."""
    if estimate is None:
        return ""
    text = format_score(estimate.value, estimate.metric, estimate.is_gain)
    margin = estimate.compute_margin()
    return text if margin is None else f"{text} ±{format_score(margin, estimate.metric)}"


def _build_main_section(report: Report) -> Section:
    """Return a table with a row for each model, and a column for each feature and task."""
    systems = report.systems
    cells = {
        (system.model_name, system.feature_name, task): score
        for system in systems
        for task, score in system.main_scores.items()
    }
    metrics = {(feature, task): score.metric for (_, feature, task), score in cells.items()}
    columns = [
        (feature, task)
        for feature in dict.fromkeys(system.feature_name for system in systems)
        for task in (*report.tasks, TASK_MEAN)
        if (feature, task) in metrics
    ]
    header = [""]
    for feature, task in columns:
        heading = format_heading(_format_task(task), metrics[feature, task], metrics.values())
        header.append(f"{feature}\n{heading}".strip())
    rows = [
        [model_name, *(format_estimate(cells.get((model_name, *column))) for column in columns)]
        for model_name in dict.fromkeys(system.model_name for system in systems)
    ]
    unit = format_title_unit(score.metric for score in cells.values())
    title = f"{report.split.capitalize()} scores{unit}, with 95% intervals"
    if any(system.runs[0].results.synthetic for system in systems):
        title += ", on synthetic speech"
    notes = [_describe_metrics(systems), *_describe_runs(systems)]
    notes += describe_protocols([run.results for system in systems for run in system.runs])
    if any(score.speaker_count < MIN_SPEAKERS for score in cells.values()):
        notes.append(
            f"An interval needs {MIN_SPEAKERS} speakers. Unless the split is official, add folds."
        )
    return Section(title, header, rows, range(1, len(header)), notes)


def _describe_metrics(systems: Sequence[System]) -> str:
    clauses = []
    for system in systems:
        for task, result in system.tasks.items():
            suffix = "" if system.main_scores[task].metric.higher_is_better else ", lower is better"
            clauses.append(f"{task} is {result.metric.replace('_', ' ')}{suffix}")
    return "; ".join(dict.fromkeys(clauses)) + "."


def _describe_runs(systems: Sequence[System]) -> Iterator[str]:
    """Yield notes on the settings, seeds, folds and speakers behind the scores."""
    if implicit := dict.fromkeys(text for system in systems for text in system.implicit_settings):
        yield f"Unless a name says otherwise, {' '.join(implicit)}."
    names_by_grid = defaultdict(list)
    for system in systems:
        grid = f"{_list_numbers('seed', system.seeds)} and {_list_numbers('fold', system.folds)}"
        if missing_count := len(system.seeds) * len(system.folds) - len(system.runs):
            grid += f", with {missing_count} of those runs missing"
        counts = (f"{system.main_scores[task].speaker_count} for {task}" for task in system.tasks)
        names_by_grid[f"{grid}; speakers: {', '.join(counts)}"].append(system.name)
    for grid, names in names_by_grid.items():
        yield f"{'Each score' if len(names_by_grid) == 1 else ', '.join(names)}: {grid}."
    if any(len(system.runs) > 1 for system in systems):
        yield (
            "Only seeds and folds are combined: each speaker's statistics are averaged over "
            "the runs, and all speakers are then scored together."
        )
    if any(len(system.runs) == 1 for system in systems):
        yield "With one run, an interval omits the variance between seeds; add seed=0,1,2."
    scores = (score for system in systems for score in system.main_scores.values())
    if any(replicate.group == "folds" for score in scores for replicate in score.by_replicate):
        yield "With one seed, the variance between folds estimates the variance between seeds."


def _build_verdict_section(comparisons: Comparisons) -> Section:
    rows, notes = [], []
    for pair, effect in comparisons.pairs.items():
        names = _format_pair_names(pair)
        for task, gain in pair.gains.items():
            bounds = gain.compute_interval(comparisons.verdict_count) or ()
            value, *interval = (format_score(x, gain.metric, True) for x in (gain.value, *bounds))
            verdict = comparisons.get_verdict(gain)
            rows.append([*names, _format_task(task), value, " to ".join(interval), verdict])
            names = ["", ""]
        subject = f"{pair.system.name} against {pair.baseline.name}"
        if effect == SHARING_AND_DROPOUT:
            notes.append(f"{subject} is {effect}, and not sharing alone.")
        if tasks := [task for task in pair.system.tasks if task not in pair.gains]:
            notes.append(f"{subject}: no {' or '.join(tasks)} on the same items, so no comparison.")
        elif pair.folds != pair.system.folds | pair.baseline.folds:
            notes.append(f"{subject} is on {_list_numbers('fold', pair.folds)} only.")
    gains = (gain for pair in comparisons.pairs for gain in pair.gains.values())
    if not all(gain.metric.higher_is_better for gain in gains):
        notes.append("Where lower is better, the gain is the decrease in the score.")
    if (count := comparisons.verdict_count) > 1:
        notes.append(f"The intervals are Bonferroni-corrected for {count} comparisons.")
    title = (
        "Against the baseline" if BASELINE in comparisons.pairs.values() else "Did sharing help?"
    )
    header = ["", "against", "task", "gain", "95% interval", "verdict"]
    return Section(title, header if rows else (), rows, (3, 4), notes)


def _build_control_section(controls: Sequence[DropoutControl]) -> Section:
    rows = []
    for control in controls:
        names = _format_pair_names(control.total)
        for task in control.total.gains:
            gains = (format_estimate(pair.gains.get(task)) for pair in control)
            rows.append([*names, _format_task(task), *gains])
            names = ["", ""]
    header = ["", "against", "task", "gain", f"from {DROPOUT}", f"from {SHARING}"]
    notes = [
        "The gain from dropout is that of the separate networks with the same dropout rates.",
        "These 95% intervals are not corrected for multiple comparisons, and give no verdicts.",
    ]
    return Section("The control: dropout or sharing?", header, rows, (3, 4, 5), notes)


def _build_counterpart_section(systems: Sequence[System]) -> Section:
    overrides = dict.fromkeys(get_sharing_override(s.runs[0], shared=False) for s in systems)
    notes = [
        f"To measure the effect of sharing on {', '.join(system.name for system in systems)}, "
        f"train the same settings with {' and '.join(overrides)}."
    ]
    if any(map(is_outdated, systems)):
        notes.append("The training code has changed, so the shared networks need retraining too.")
    commands = format_counterpart_commands(systems)
    return Section("Missing counterparts", notes=notes, commands=commands)


def _build_task_sections(task: str, systems: Sequence[System]) -> Iterator[Section]:
    tables: dict[str, dict[str, dict[str, Estimate]]] = defaultdict(dict)
    for system in (system for system in systems if task in system.tasks):
        scores = system.scores[task].values()
        tables[f"{task}: all scores"][system.name] = {score.metric.label: score for score in scores}
        for name, metric in get_result_type(system.tasks[task]).column_metrics.items():
            title = f"{task}: {metric.label} by label"
            tables[title][system.name] = system.column_scores[task][name]
    for title, table in tables.items():
        yield _build_score_section(title, table)


def _build_score_section(title: str, scores: Mapping[str, Mapping[str, Estimate]]) -> Section:
    """Tabulate `scores` by system and name. A table that would be too wide is transposed."""
    metrics = {name: score.metric for row in scores.values() for name, score in row.items()}
    headings = (format_heading(name, metric, metrics.values()) for name, metric in metrics.items())
    table = [["", *headings]]
    for system_name, row in scores.items():
        table.append([system_name, *(format_estimate(row.get(name)) for name in metrics)])
    if is_transposed := len(metrics) > MAX_SCORE_COLUMNS:
        table = [list(column) for column in zip(*table, strict=True)]
        table[0] = [system_name.replace(" ", "\n", 1) for system_name in table[0]]
    header, *rows = table
    return Section(title, header, rows, range(1, len(header)), show_in_terminal=not is_transposed)


def _format_task(task: str) -> str:
    return "mean" if task == TASK_MEAN else task


def _format_pair_names(pair: Pair) -> list[str]:
    """Return both names. The baseline's omits the settings that the system's has too."""
    first_word, *other_words = pair.baseline.name.split(" ")
    distinct_words = (word for word in other_words if word not in pair.system.name.split(" "))
    return [pair.system.name, " ".join([first_word, *distinct_words])]


def _list_numbers(noun: str, numbers: Collection[int]) -> str:
    return f"{noun}{'s' if len(numbers) > 1 else ''} {', '.join(map(str, sorted(numbers)))}"
