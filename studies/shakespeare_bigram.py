"""The floor for studies/shakespeare.yaml: counts which character follows which, in all the training text.

python studies/shakespeare_bigram.py studies/shakespeare.yaml
"""

import argparse
from pathlib import Path

import numpy as np
import yaml

from rayfl.config.paths import anchor_paths
from rayfl.config.reading import read_experiment
from rayfl.core.packing import IGNORED
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.runner.preparation import prepare


def pairs(federation: Federation, rows: Array) -> tuple[Array, Array]:
    """Each character of these samples that has a next one, and that next one."""
    assert federation.packing
    ids = federation.packing.sequence(federation.x[rows], federation.packing.parts[0])[:, :, 0]
    following = federation.y[rows]
    return ids[following != IGNORED].astype(int), following[following != IGNORED]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", type=Path)
    study = parser.parse_args().study
    settings = anchor_paths(yaml.safe_load(study.read_bytes())["experiment"], study.absolute().parent)
    federation = prepare(read_experiment(settings, {})).job.federation
    counts = np.ones((federation.y.max() + 1,) * 2)  # add-one smoothing
    np.add.at(counts, pairs(federation, federation.train.numbers), 1)
    chances, test = counts / counts.sum(1, keepdims=True), federation.splits["test"]
    by_client = (pairs(federation, test.of(client)) for client in range(federation.clients))
    accuracy = np.mean([(chances.argmax(1)[ids] == following).mean() for ids, following in by_client])
    perplexity = np.exp(-np.log(chances[pairs(federation, test.numbers)]).mean())
    print(f"Mean test accuracy of the speakers: {100 * accuracy:.1f}%. Pooled perplexity: {perplexity:.2f}.")


if __name__ == "__main__":
    main()
