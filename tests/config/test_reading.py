from pathlib import Path

import pytest

import rayfl
from rayfl.config.overrides import parse_overrides
from rayfl.config.reading import read_experiment
from rayfl.storage.yaml_files import dump_yaml, parse_yaml

ROOT = Path(__file__).parents[2]


@pytest.fixture
def read(tmp_path):
    def read(content, *overrides):
        path = tmp_path / "experiment.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_experiment(path, parse_overrides(overrides))

    return read


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name)
def test_every_example_parses_and_survives_being_written_out(path, read):
    settings = read_experiment(path).to_dict()
    assert read(dump_yaml(settings)).to_dict() == settings


def test_the_demo_is_the_quickstart_example():
    assert (ROOT / "examples/quickstart.yaml").read_text() == (ROOT / "rayfl/cli/quickstart.yaml").read_text()


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "train:\neval:\npersonalize:\nmodel: {}\n"])
def test_everything_has_a_default(content, read):
    assert read(content) == rayfl.Experiment()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000),
        (".5e1", 5),
        ("010", 10),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
    ],
)
def test_yaml_reads_numbers_as_people_do(text, value):
    assert parse_yaml(text, "") == value
    assert parse_yaml(dump_yaml([value, text]), "") == [value, text]


def test_a_rate_in_scientific_notation_is_a_number(read):
    assert read("train: {lr: 1e-3}").train.lr == read("", "train.lr=1e-3").train.lr == 0.001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding, read):
    experiment = read("rounds: 3\r\npersonalize: {name: ft, label: µ}\r\n".encode(encoding))
    assert (experiment.rounds, experiment.personalize[0].title) == (3, "µ")


def test_anchors_share_settings(read):
    _, second = read("personalize: [&a {name: ft, lr: 0.3}, {<<: *a, name: lp}]").personalize
    assert (second.name, second.lr) == ("lp", 0.3)


BAD_FILES = {
    "lr: 0.1": "unknown key 'lr'. Did you mean train.lr",
    "num_clients: 30": "Did you mean data.partition.clients or eval.clients?",
    "train: {learning_rate: 1}": "train: unknown key 'learning_rate'. Did you mean train.lr",
    "train: {rounds: 3}": "Did you mean rounds, at the top level?",
    "train: {momentun: 0.9}": "train: unknown key 'momentun'. Did you mean 'momentum'?",
    "train: {lr:0.1}": "put a space after the colon in 'lr:0.1'",
    "1: 2": "unknown key 1.",
    "data: digits": "data: should be keys and values, not 'digits'. Its keys are: seed, source",
    "algorithm: FedProx": "unknown algorithm 'FedProx'. Did you mean 'fedprox'?",
    "algorithm: {name: fedavg, mu: 1}": "fedavg has no option 'mu'. It is an option of fedprox",
    "algorithm: {fedprox: {mu: 1}}": "as in {name: fedprox, ...}",
    "algorithm: [fedavg]": "algorithm: expected a name",
    "model: net.py": "as in net.py:NAME",
    "model: ./absent.py:build": "absent.py. Paths in an experiment file are relative to that file",
    "model: absent:build": "there is no module 'absent'",
    "model: {hidden: 64}": "model.hidden: should be a list in brackets, not 64",
    "model: {hidden: [64, null]}": "model.hidden.1: an item of a list cannot be null",
    "model: {hidden: [64, true]}": "model.hidden: expected a number, not true",
    "personalize: [ft, null]": "personalize.1: an item of a list cannot be null",
    "personalize: none": "For none, write null.",
    "personalize: ft, lp": "Write a list as [a, b].",
    "personalize: [ft, ft]": "two results would be called 'ft'",
    "personalize: [ft, {name: lp, lr: -1}]": "personalize.1.lr: should be greater than or equal to 0, not -1",
    "rounds: 1.5": "rounds: should be a valid integer, not 1.5",
    "rounds: yes": "rounds: expected a number, not true",
    "participation: 50": "participation: should be less than or equal to 1, not 50",
    "participation: 50%": "Write a fraction, as in 0.5.",
    "{participation: 0.5, clients_per_round: 3}": "say the same thing",
    "train: {lr: .nan}": "train.lr: should be a finite number",
    "train: {lr: null}": "train.lr: should be a valid number, not null",
    "train: {optimizer: adam, momentum: 0.9}": "adam would ignore it",
    "train: {schedule: steps}": "train.schedule.after: this key is required",
    "train: {schedule: {name: steps, after: []}}": "after: should have at least 1 item, not []",
    "engine: fast": "should be 'auto', 'compiled', 'cohort' or 'loop', not 'fast'",
    "train:\n\tlr: 1": "line 2, column 2: not valid YAML: it has a tab",
    "train:\n  lr: 1\n\tepochs: 2": "line 3, column 2: not valid YAML: it has a tab",
    "train:\n  lr: 0,1": "Write a decimal point",
    "rounds: 1,000": "Write a number as 1000",
    "rounds: 1:30": "rounds: should be a valid integer, not '1:30'",
    "train: {lr: 0,1}": "the comma cuts 0,1 in two",
    "model: {hidden: [1,024]}": "the comma cuts 1,024 in two",
    "personalize: {name: ft, label: no}": "YAML reads it as False. Put it in quotes.",
    "personalize: {name: ft, label: \u201cmine\u201d}": "curly quotes",
    r'data: {source: "C:\Users\me\a.csv"}': "Write a path with /, or in single quotes",
    r'data: {source: "data\sites.csv"}': "Write a path with /, or in single quotes",
    r'data: {source: "data\train.csv"}': "Write a path with /, or in single quotes",
    "rounds: 1\n---\nrounds: 2": "line 3, column 1: not valid YAML: a second document begins",
    "```yaml\nrounds: 1\n```": "Remove the ``` lines",
    "train:\n  lr: 1\n   epochs: 2": "line 3, column 10: not valid YAML: a colon is out of place",
    "train: {lr: 1": "expected ',' or '}'",
    "rounds: 1\nrounds: 2": "line 2, column 1: not valid YAML: the key 'rounds' appears twice",
    "model: &a [*a]": "one contains itself",
    "seed: !!bool x": "not valid YAML",
    "seed: !!python/name:os.getcwd": "not valid YAML",
    "- fedavg": "must hold keys and values",
    b"\x80\x02\x00": "is not YAML text",
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.items(), ids=range(len(BAD_FILES)))
def test_a_bad_file_is_named_with_the_key_and_the_fix(content, message, read, tmp_path):
    with pytest.raises(rayfl.InputError) as refusal:
        read(content)
    assert message in str(refusal.value)
    assert str(refusal.value).startswith(str(tmp_path / "experiment.yaml"))


def test_every_bad_key_is_reported_once_and_blamed_on_where_it_came_from(read):
    with pytest.raises(rayfl.InputError) as refusal:
        read("data: {source: {name: synthetic, features: -1}}", "train.lr=fast")
    in_file, in_override = str(refusal.value).splitlines()
    assert in_file.endswith("experiment.yaml: data.source.features: should be greater than 0, not -1")
    assert in_override == "the overrides: train.lr: should be a valid number, not 'fast'"


def test_paths_are_relative_to_the_file_and_in_an_override_to_the_working_folder(read, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert read("data: {source: a.npz}").data.source.name == str(tmp_path / "a.npz")
    assert read("", "data.source=a.npz").data.source.name == str(tmp_path / "elsewhere/a.npz")
    assert read("data: {source: ~no-one/a.npz}").data.source.name == str(tmp_path / "~no-one/a.npz")


def test_overrides(read):
    content = "algorithm: fedprox\nclients_per_round: 3\npersonalize: [ft, lp, {name: ft, label: slow}]"
    experiment = read(
        content,
        *("algorithm.mu=2", "participation=0.5", "model.hidden=[3, 4]"),
        *("personalize.lr=0.5", "personalize.slow.lr=0.1", "personalize.1.epochs=2"),
    )
    assert (experiment.algorithm.name, experiment.algorithm.mu, experiment.model.hidden) == (
        "fedprox",
        2,
        (3, 4),
    )
    assert (experiment.clients_per_round, experiment.participation) == (None, 0.5)
    assert [(p.lr, p.epochs) for p in experiment.personalize] == [(0.5, 15), (0.5, 2), (0.1, 15)]


def test_a_new_name_drops_the_old_options_and_the_callers_dict_is_left_alone():
    given = {"algorithm": {"name": "fedprox", "mu": 1}, "personalize": [{"name": "ft"}]}
    assert read_experiment(given, {"algorithm": "fedavg", "personalize.lr": 1}).algorithm.name == "fedavg"
    assert given == {"algorithm": {"name": "fedprox", "mu": 1}, "personalize": [{"name": "ft"}]}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr", "Write dotted.key=value"),
        ("train..lr=1", "is not an override"),
        ("rounds=", "has no value"),
        ("train.lr=[1", "the override 'train.lr=.1', line 1"),
        ("rounds.x=1", "3 is a plain value"),
        ("lr=1", "the overrides: unknown key 'lr'. Did you mean train.lr"),
        ("personalize.1.lr=1", "the list has no item '1'"),
        ("personalize.fts.lr=1", "Did you mean 'ft'"),
    ],
)
def test_bad_overrides(override, message, read):
    with pytest.raises(rayfl.InputError, match=message):
        read("rounds: 3\npersonalize: ft", override)
