"""Time to accuracy on the CPU: `experiment=fast` and the paper's `wsprop3` in stock Lightning.

Each fold runs both from audio files to test scores, one after the other, with an empty cache.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.inputs import FOLDS, get_real_overrides
from benchmarks.measurement import describe_hardware, measure_command
from mtlspeech.utils.console import build_table, stderr, stdout

STOCK_SECONDS, FAST_SECONDS = "stock, seconds", "fast, seconds"
STOCK_BEST_SECONDS = "stock, seconds to its best epoch"


def measure_fold(overrides: list[str], work_directory: Path) -> dict[str, float]:
    """Return the fold's table column, by row name."""
    stock_path, run_directory = work_directory / "stock.json", work_directory / "run"
    stock_cost = measure_command(
        "-m", "benchmarks.alternatives.train", "stock", stock_path, *overrides
    )
    stock = json.loads(stock_path.read_bytes())
    stderr.print(f"Stock's validation scores by epoch: {stock['validation']}")
    directories = f"cache_dir={work_directory}", f"hydra.run.dir={run_directory}"
    fast_cost = measure_command(
        "-m", "mtlspeech", "train", "experiment=fast", *overrides, *directories
    )
    tasks = json.loads((run_directory / "results.json").read_bytes())["tasks"]
    return {
        **{f"stock, {name}": 100 * score for name, score in stock["test"].items()},
        **{f"fast, {name}": 100 * task["test"][task["metric"]] for name, task in tasks.items()},
        "stock, epochs": len(stock["validation"]),
        STOCK_SECONDS: stock_cost.seconds,
        STOCK_BEST_SECONDS: stock_cost.seconds - stock["seconds_after_best"],
        FAST_SECONDS: fast_cost.seconds,
        "stock, peak MB": stock_cost.megabytes,
        "fast, peak MB": fast_cost.megabytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with timit-sample and crema-d")
    overrides = [*get_real_overrides(parser.parse_args().data), "trainer.accelerator=cpu"]
    columns = []
    for fold in FOLDS:
        with TemporaryDirectory() as work_directory:
            columns.append(measure_fold([*overrides, f"fold={fold}"], Path(work_directory)))
        stderr.print(f"Fold {fold}: {columns[-1]}")

    table = build_table()
    table.add_column("fold")
    for heading in (*map(str, FOLDS), "mean"):
        table.add_column(heading, justify="right")
    means = {row: fmean(column[row] for column in columns) for row in columns[0]}
    for row in means:
        table.add_row(row, *(f"{column[row]:.1f}" for column in (*columns, means)))
    stdout.print(describe_hardware(), table)
    for row in (STOCK_SECONDS, STOCK_BEST_SECONDS):
        stdout.print(f"({row}) / ({FAST_SECONDS}): {means[row] / means[FAST_SECONDS]:.1f}")


if __name__ == "__main__":
    main()
