import pytest

import rayfl
from rayfl.algorithms import ALGORITHMS
from rayfl.cli.listing import REGISTRIES, listing


def test_everything_is_listed_with_a_summary_and_its_options():
    rows = list(listing(None))
    text = "\n".join(text for _, text in rows)
    assert [topic.strip() for topic, _ in rows if topic.startswith(" ")] == [
        n for t in REGISTRIES for n in t.entries
    ]
    assert [topic for topic, text in rows if topic.startswith(" ") and not text] == []
    options = {
        name for table in REGISTRIES for entry in table.entries.values() for name in entry.model_fields
    }
    assert [name for name in options - {"name"} if f"{name}=" not in text] == []


def test_a_kind_or_a_name_narrows_it():
    assert sum(topic.startswith(" ") for topic, _ in listing("algorithm")) == len(ALGORITHMS.entries)
    _, (name, summary), (_, options), (_, space), _ = listing("FedProx")
    assert (name, summary.endswith("(Li et al., 2020)")) == ("  fedprox", True)
    assert options == "weighting=samples, server=null, mu=0.01"
    assert space == "Searches mu loguniform [0.001, 1]"
    assert "McMahan" not in str(list(listing("fedpft_adapter")))
    with pytest.raises(rayfl.InputError, match="Did you mean 'partitions'"):
        list(listing("partitons"))
