"""Text classification with an encoder, which trains whole or through adapters."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import rayfl
from rayfl.cli.exporting import export
from rayfl.core.notices import Caution
from rayfl.models.adapters import Bottleneck
from rayfl.runner.preparation import prepare
from tests.backbones import classifying, write_sentences
from tests.support import assert_close, assert_same_bits, simulate, small

WAYS = ["adapters", "whole"]
TEXTS, REPLIES = ["the cat", "a big old red soup the", "moon"], ["red", "the old", "a a big"]
PAIR = ["text", "reply"]
LP_FT = {"name": "lp_ft", "epochs": 3, "lp_epochs": 2, "optimizer": "adam", "lr": 0.003}
FIXED_MIX = {"name": "mix", "weight": 0.4}


@pytest.fixture
def table(tmp_path):
    return write_sentences(tmp_path / "sentences.csv")


@pytest.fixture
def encoding(backbones, table):
    return lambda kind="bert", **options: classifying(backbones(kind), table, **options)


def module_of(*overrides):
    return prepare(small(*overrides)).job.network.module.eval()


def plain_features(encoder, tokenizer, *columns, pooling="mean", max_length=None):
    """With transformers alone, one sample at a time, and so without padding."""
    features = []
    for texts in zip(*columns, strict=True):
        inputs = tokenizer(*texts, truncation=bool(max_length), max_length=max_length, return_tensors="pt")
        [states] = encoder(**inputs).last_hidden_state
        features.append(states.mean(0) if pooling == "mean" else states[0])
    return torch.stack(features)


def loaded(folder):
    import transformers

    return transformers.AutoModel.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("columns", [[TEXTS], [TEXTS, REPLIES]], ids=["texts", "pairs"])
@pytest.mark.parametrize(
    ("kind", "train", "pooling"),
    [
        ("bert", "adapters", "mean"),
        ("bert", "whole", "token"),
        ("distilbert", "adapters", "token"),
        ("mpnet", "adapters", "mean"),
        ("mpnet", "whole", "mean"),
    ],
)
def test_a_padded_batch_gives_what_the_encoder_gives_each_text(
    kind, train, pooling, columns, encoding, backbones
):
    model = module_of(encoding(kind, train=train, pooling=pooling))
    expected = model.head(plain_features(*loaded(backbones(kind)), *columns, pooling=pooling))
    assert_close(model(model.tokenize(*columns)), expected)


@pytest.mark.parametrize("train", WAYS)
def test_more_padding_changes_no_bit_and_is_not_computed(train, encoding):
    model = module_of(encoding(train=train))
    x, lengths = model.tokenize(TEXTS), []
    model.backbone.embeddings.register_forward_hook(lambda _, __, states: lengths.append(states.shape[1]))
    assert_same_bits(model(functional.pad(x, (0, 30), value=-1)), model(x))
    assert lengths == [8, 8]


def test_an_input_is_weighed_alike_whatever_its_padding(encoding):
    model = module_of(encoding())
    together, alone = model.tokenize(TEXTS), model.tokenize(TEXTS[0])
    assert model.identities(together)[0] == model.identities(alone)[0] != model.identities(together)[1]
    assert_close(model.embed(together)["mean"][:1], model.embed(alone)["mean"])


@pytest.mark.parametrize("train", WAYS)
def test_what_trains(train, encoding):
    simulation = simulate(encoding(train=train))
    initial = simulation.job.initial
    changed = {name for name, weight in simulation.weights.items() if not weight.equal(initial[name])}
    assert changed == set(simulation.job.network.layout.parameters())
    in_backbone = {name for name in changed if name.startswith("backbone.")}
    assert changed - in_backbone == set(simulation.job.network.layout.select("head"))
    if train == "whole":
        assert "backbone.embeddings.word_embeddings.weight" in in_backbone
        assert not any("pooler" in name for name in changed)
    else:
        assert {name.partition(".adapter.")[0].rpartition(".")[2] for name in in_backbone} == {
            "query",
            "value",
        }


@pytest.mark.parametrize(
    ("train", "methods"),
    [
        *((train, {"algorithm": "fedavg", "personalize": LP_FT}) for train in WAYS),
        *((train, {"algorithm": "fedper"}) for train in WAYS),
        ("adapters", {"algorithm": "feddpa_f", "personalize": {"name": "mix", "centre": True}}),
        ("adapters", {"algorithm": "feddpa_t", "personalize": {"name": "mix", "weight": 0.3}}),
        ("whole", {"personalize": [{"name": "lora", "epochs": 1}, {"name": "adapter", "epochs": 1}]}),
    ],
    ids=str,
)
def test_the_methods_learn_the_topics(train, methods, encoding, run):
    results = run(small(encoding(train=train), methods, rounds=6)).results
    scores = [splits["test"] for label, splits in results.items() if not label.endswith(".shared")]
    assert min(one["local"] for one in scores) > 0.7  # a guess scores a third
    assert len({one["loss"] for one in scores}) == len(scores)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "mpnet"])
def test_the_personalizer_adapter_follows_each_block(kind, encoding, run):
    result = run(small(encoding(kind, train="whole"), personalize={"name": "adapter", "epochs": 1}))
    model = result.model("s1")
    adapters = [layer for layer in model.backbone.modules() if isinstance(layer, Bottleneck)]
    assert len(adapters) == 2
    x = model.tokenize(TEXTS)
    assert not model(x).allclose(result.model()(x), atol=1e-3)
    assert_close(model(model.tokenize(TEXTS[0])), model(x)[:1])


@pytest.mark.parametrize("train", WAYS)
def test_the_second_text_of_a_pair_is_read(train, encoding, run):
    results = run(small(encoding(train=train, text=PAIR[::-1]), rounds=6)).results
    assert results["fedavg"]["test"]["local"] > 0.7  # the first text has only fillers


@pytest.mark.slow
@pytest.mark.parametrize(("train", "algorithm"), [("adapters", "feddpa_t"), ("whole", "fedper")])
def test_actors_and_a_resume_give_the_same_bits(train, algorithm, encoding, run, two_actors, tmp_path):
    changes = encoding(train=train, text=PAIR) | {"algorithm": algorithm}
    here = run(small(changes, rounds=3))
    run(small(changes, rounds=2), tmp_path / "resumed")
    there = run(small(changes, rounds=3), tmp_path / "resumed", on=two_actors)
    assert (here.fingerprint, here.results) == (there.fingerprint, there.results)


@pytest.mark.parametrize("train", WAYS)
def test_a_resume_with_another_tokenizer_is_refused(train, backbones, table, run, tmp_path):
    folder = shutil.copytree(backbones("bert"), tmp_path / "bert")
    changes = classifying(folder, table, train=train)
    run(small(changes, rounds=1), tmp_path / "run")
    stored = json.loads((folder / "tokenizer.json").read_text())
    words = stored["model"]["vocab"]
    words["cat"], words["sun"] = words["sun"], words["cat"]
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(rayfl.InputError, match="the tokens that it makes of the data"):
        run(small(changes, rounds=2), tmp_path / "run")


def test_records_and_leafs_tweets_give_the_tokens_of_a_table(encoding, table, tmp_path):
    def tokens(source, **data):
        federation = prepare(small(encoding() | {"data": {"source": str(source), **data}})).job.federation
        return sorted(federation.x.tolist())

    rows, pairs = pd.read_csv(table), {"text": PAIR, "client": "site"}
    rows.to_json(records := tmp_path / "records.jsonl", orient="records", lines=True)
    assert tokens(records, **pairs) == tokens(table, **pairs)
    users = {
        site: {"x": [["1", "Mon", "NO_QUERY", site, text] for text in own.text], "y": list(own.label)}
        for site, own in rows.groupby("site")
    }
    (tweets := tmp_path / "tweets.json").write_text(json.dumps({"users": list(users), "user_data": users}))
    assert tokens(tweets) == tokens(table, text="text", client="site")


def test_long_texts_are_cut_and_counted(encoding, table):
    prepared = prepare(small(encoding(), {"data.tokens.length": 6}))
    cut = (pd.read_csv(table).text.str.split().str.len() > 4).sum()
    assert f"{cut} of 120 samples lose their end, to fit 6 tokens." in prepared.notices
    model = prepared.job.network.module
    assert_same_bits(model.tokenize("a big old red soup"), model.tokenize("a big old red"))


@pytest.mark.parametrize(("kind", "room"), [("bert", 24), ("mpnet", 22)])
def test_a_new_text_may_be_as_long_as_the_encoder_allows(kind, room, encoding):
    model = module_of(encoding(kind))
    x = model.tokenize(["cat " * 50, ""])
    assert x.shape == (2, 2, room)
    assert model(x).isfinite().all()


def test_a_language_that_the_tokenizer_lacks_gets_a_caution(encoding, table):
    def cautions():
        return [one for one in prepare(small(encoding())).notices if isinstance(one, Caution)]

    assert cautions() == []
    rows = pd.read_csv(table)
    rows.assign(text=rows.text.str.upper()).to_csv(table, index=False)
    assert "100% of the tokens are unknown" in cautions()[0]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt2", {}, "is no encoder. To classify text, name one"),
        ("t5", {}, "is no encoder"),
        ("vit", {}, "takes images, but the data is text"),
        ("convbert", {}, "lets padding change its states"),
        ("bert", {"data.tokens.length": 25}, "takes at most 24 tokens, not 25"),
        ("bert", {"data.tokens.length": 2}, "leaves no room for text"),
        ("bert", {"model.prompt_tokens": 9}, "Set data.tokens.length"),
        ("bert", {"model.train": "whole", "model.rank": 2}, "model.rank does not apply to train: whole"),
        ("bert", {"model.train": "whole", "model.dtype": "bfloat16"}, "set engine.precision"),
        ("bert", {"model.train": "whole", "algorithm": "feddpa_f"}, "without train: whole"),
        ("bert", {"task": "next_token"}, "one output for each text, not for each position"),
        ("bert", {"data": {"source": "digits"}}, "name it in data.text"),
        ("vit", {"data": {"source": "digits"}, "model.train": "whole"}, "only to an encoder of data.text"),
    ],
)
def test_what_does_not_fit_is_refused(kind, changes, message, encoding):
    with pytest.raises(rayfl.InputError, match=message):
        prepare(small(encoding(kind), changes))


def test_a_folder_without_its_tokenizer_is_refused(backbones, table, tmp_path):
    folder = shutil.copytree(backbones("bert"), tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(rayfl.InputError, match="has no tokenizer"):
        prepare(small(classifying(folder, table)))


TARGETS = {
    "classification": "label",
    "multilabel": ["has_pets", "has_red"],
    "regression": "pets",
}


@pytest.fixture
def held_out(table):
    """Adds the columns of `TARGETS` and a split to the table. Gives the test rows of the client s1."""
    rows = pd.read_csv(table)
    rows["pets"] = 10 + 5 * (rows.label == "pets")
    rows["has_pets"], rows["has_red"] = 1 * (rows.label == "pets"), 1 * rows.text.str.contains("red")
    rows["part"] = np.where(rows.index < 90, "train", "test")
    rows.to_csv(table, index=False)
    return rows[(rows.site == "s1") & (rows.part == "test")]


def with_target(task):
    return {"task": task, "data.label": TARGETS[task], "data.split": "part"}


def loss_of(outputs, rows, described, task):
    """From what a user has: the model's outputs, the table's rows, and the model's description."""
    y = rows[TARGETS[task]].to_numpy()
    if task == "classification":
        return functional.cross_entropy(outputs, torch.tensor([described["classes"].index(one) for one in y]))
    y = torch.tensor(y, dtype=torch.float32)
    if task == "multilabel":
        return functional.binary_cross_entropy_with_logits(outputs, y)
    return functional.mse_loss(outputs[:, 0], (y - described["target"]["mean"]) / described["target"]["std"])


def scored_loss(result, method):
    [loss] = result.frame("clients").query("client == 's1' and split == 'test' and method == @method").loss
    return pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("train", WAYS)
@pytest.mark.parametrize(("task", "least"), [("multilabel", 0.85), ("regression", 0.4)])
def test_other_targets_are_learnt(task, least, train, encoding, held_out, run):
    results = run(small(encoding(train=train), with_target(task), rounds=20)).results
    assert results["fedavg"]["test"]["local"] > least  # a constant scores 0.7 and 0


@pytest.mark.parametrize(
    ("train", "task", "methods", "label"),
    [
        ("adapters", "classification", {"algorithm": "feddpa_f"}, "feddpa_f"),
        (
            "adapters",
            "multilabel",
            {"algorithm": "feddpa_t", "personalize": {"name": "mix", "scale": 1}},
            "mix",
        ),
        ("adapters", "regression", {"personalize": LP_FT}, "lp_ft"),
        ("whole", "classification", {"algorithm": "fedper"}, "fedper"),
    ],
    ids=str,
)
def test_a_loaded_model_is_the_one_that_was_scored(train, task, methods, label, encoding, held_out, run):
    result = rayfl.load(run(small(encoding(train=train, text=PAIR), with_target(task), methods)).path)
    model, described = result.model("s1"), json.loads((result.path / "model.json").read_text())
    outputs = model(model.tokenize(held_out.text, held_out.reply))
    assert loss_of(outputs, held_out, described, task).item() == scored_loss(result, label)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "task", "methods", "label"),
    [
        ("adapters", "classification", {"algorithm": "feddpa_t", "personalize": FIXED_MIX}, "mix"),
        ("adapters", "regression", {"algorithm": "fedper"}, "fedper"),
        ("whole", "multilabel", {"personalize": LP_FT}, "lp_ft"),
    ],
    ids=str,
)
def test_an_exported_folder_gives_the_scored_outputs_without_rayfl(
    train, task, methods, label, encoding, held_out, backbones, run, tmp_path
):
    import peft

    changes = with_target(task) | {"data.tokens.length": 9}
    result = run(small(encoding(train=train, text=PAIR), methods, changes))
    export(result.path, folder := tmp_path / "exported", "s1", None, {})
    encoder, tokenizer = loaded(folder if train == "whole" else backbones("bert"))
    if train == "adapters":
        encoder = peft.PeftModel.from_pretrained(encoder, folder)
    described = json.loads((folder / "rayfl.json").read_text())
    options = {key: described[key] for key in ("pooling", "max_length")}
    features = plain_features(encoder, tokenizer, held_out.text, held_out.reply, **options)
    outputs = functional.linear(features, **load_file(folder / "head.safetensors"))
    assert loss_of(outputs, held_out, described, task).item() == scored_loss(result, label)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), [("bert", "lora"), ("distilbert", "lora"), ("mpnet", "adapter")])
def test_a_program_gives_the_scored_outputs_at_any_length(kind, method, encoding, held_out, run, tmp_path):
    changes = with_target("classification") | {"personalize": {"name": method, "epochs": 1}}
    result = run(small(encoding(kind, train="whole"), changes))
    with pytest.raises(rayfl.InputError, match=r"has added or renamed layers.*Export a \.pt2 file"):
        export(result.path, tmp_path / "folder", "s1", None, {})
    export(result.path, tmp_path / "model.pt2", "s1", None, {})
    model, program = result.model("s1"), torch.export.load(tmp_path / "model.pt2").module()
    described = json.loads((tmp_path / "model.pt2.json").read_text())
    loss = loss_of(program(model.tokenize(held_out.text)), held_out, described, "classification")
    assert loss.item() == scored_loss(result, method)
    assert described["input_shape"] == [2, None]
    for x in map(model.tokenize, ("", "moon", ["cat " * 50, "soup"])):
        assert_close(program(x), model(x))


@pytest.mark.slow
def test_minilm_tells_the_topics_of_words_that_it_was_not_trained_on(table, run):
    changes = classifying("sentence-transformers/all-MiniLM-L6-v2", table)
    result = run(small(changes, {"train.lr": 0.003, "eval.every": 0}, rounds=3))
    model = result.model()
    predicted = model(model.tokenize(["a puppy", "the noodles", "a big planet"])).argmax(1)
    assert np.array(["food", "pets", "sky"])[predicted].tolist() == ["pets", "food", "sky"]
