"""The table of a run's results, as text that the terminal and the page both show."""

from dataclasses import dataclass

from rayfl.experiment.summary import Results

# Each metric's heading and meaning, in the order of the columns.
COLUMNS = {
    "local": ("Local", "each client's model on its own data"),
    "global": ("Global", "each client's model on the other clients' data"),
    "average": ("Average", "the mean of Local and Global"),
    "worst": ("Worst", "each model's lowest score on another client"),
    "c_std": ("C-Std", "the standard deviation of Local across clients"),
}


@dataclass(frozen=True)
class ResultTable:
    title: str
    headings: list[str]
    rows: list[list[str]]


def main_split(results: Results) -> str:
    return "test" if any("test" in splits for splits in results.values()) else "val"


def result_table(results: Results, split: str) -> ResultTable:
    rows = [
        [label, *(f"{100 * splits[split][name]:.1f}" if name in splits[split] else "-" for name in COLUMNS)]
        for label, splits in results.items()
    ]
    title = f"{'Test' if split == 'test' else 'Validation'} accuracy (%)"
    return ResultTable(title, ["Method", *(heading for heading, _ in COLUMNS.values())], rows)
