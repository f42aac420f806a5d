"""Writes the TREC questions among the FedDPA authors' FLAN records as a table, for studies/trec_minilm.yaml.

    python studies/trec_table.py PATH/dataset1 trec.csv

dataset1 is in the data folder of github.com/Lydia-yang/FedDPA. The questions and their six classes are from
Li and Roth, "Learning Question Classifiers", COLING 2002. FLAN's wording around each question is removed.
"""

import argparse
import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

WORDINGS = (
    r'[^"]*"(.+)" (?:asking about|be an entity).*',
    r"(?:Here is a question: |Q: )?(.+?)\n\n(?:Would the answer|What kind of thing|Which one of the).*",
)


def question_in(instruction: str) -> str:
    for wording in WORDINGS:
        if match := re.fullmatch(wording, instruction, re.DOTALL):
            return match[1]
    raise SystemExit(f"cannot find the question in {instruction!r}")


def rows(folder: Path) -> Iterator[tuple[str, str, str]]:
    training_files, test_files = (
        sorted(folder.glob("*/local_training_*.json")),
        sorted(folder.glob("*.jsonl")),
    )
    records = {
        "train": [record for file in training_files for record in json.loads(file.read_bytes())],
        "test": [json.loads(line) for file in test_files for line in file.read_bytes().splitlines()],
    }
    for split, own in records.items():
        for record in own:
            if record["task"] == "trec":
                yield question_in(record["instruction"]), record["output"], split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset1", type=Path)
    parser.add_argument("table", type=Path)
    arguments = parser.parse_args()
    if not (found := list(rows(arguments.dataset1))):
        raise SystemExit(f"{arguments.dataset1} has no TREC records. Name the folder dataset1.")
    with arguments.table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("question", "label", "part"), *found])
    print(f"{arguments.table}: {len(found)} questions")


if __name__ == "__main__":
    main()
