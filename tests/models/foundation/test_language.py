import json
import shutil
import sys

import pytest
import torch
from torch import nn

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.models.foundation import loading
from rayfl.models.foundation.layers import LowRank
from rayfl.models.foundation.peft_format import write_adapter
from rayfl.models.foundation.prompts import TEMPLATE, Prompter
from rayfl.runner.preparation import prepare
from tests.backbones import adapting
from tests.support import assert_close, small

pytestmark = pytest.mark.slow

ROWS = [0, 13, 26, 39, 40]  # of several tasks and lengths


@pytest.fixture(scope="module", params=["gpt2", "llama", "t5"])
def bench(request, backbones):
    """A model with two adapters that both do something, its backbone's folder, and some samples."""
    folder = backbones(request.param)
    job = prepare(small(adapting(folder), algorithm="feddpa_t")).job
    torch.manual_seed(0)
    for layer in job.network.module.modules():
        if isinstance(layer, LowRank):
            nn.init.normal_(layer.up, std=0.05)
    return job.network.module.eval(), folder, job.federation.samples(ROWS)[0]


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
@torch.no_grad()
def test_peft_gives_the_same_loss_on_the_answer_alone_and_the_same_text(bench, share, tmp_path):
    import peft
    import transformers

    model, folder, x = bench
    model.share.fill_(share)
    write_adapter(model, str(folder), share, tmp_path)
    is_causal = folder.name != "t5"
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    theirs = peft.PeftModel.from_pretrained(kind.from_pretrained(folder), tmp_path).eval()

    losses, texts = model(x), model.answer(x, beams=2, max_new_tokens=4)
    for sample, loss, text in zip(x.long(), losses, texts, strict=True):
        prompt, answer = (row[row >= 0][None] for row in sample)
        labels = torch.cat([torch.full_like(prompt, -100), answer], 1) if is_causal else answer
        inputs = torch.cat([prompt, answer], 1) if is_causal else prompt
        assert_close(loss, theirs(input_ids=inputs, labels=labels).loss)
        tokens = theirs.generate(
            input_ids=prompt, num_beams=2, max_new_tokens=4, pad_token_id=int(not is_causal)
        )
        new = tokens[0, prompt.shape[1] if is_causal else 1 :]
        assert text == model.prompter.tokenizer.decode(new, skip_special_tokens=True)
    assert any(texts)
    with theirs.disable_adapter():
        assert not torch.isclose(loss, theirs(input_ids=inputs, labels=labels).loss)


def test_an_embedding_sees_neither_padding_nor_the_answer_nor_the_local_adapter(bench):
    model, _, x = bench
    model.share.fill_(1)
    together, unanswered = model.embed(x), x.clone()
    unanswered[:, 1] = -1
    model.share.fill_(0)
    for row in range(len(x)):
        assert_close({k: e[row : row + 1] for k, e in together.items()}, model.embed(unanswered[[row]]), 1e-5)
    assert model.identities(x) == model.identities(unanswered)
    assert not together["mean"].allclose(together["token"])


def test_only_the_adapters_have_dropout(backbones):
    def is_random(dropout):
        job = prepare(small(adapting(backbones("gpt2")), {"model.dropout": dropout})).job
        job.network.load({name: torch.ones_like(t).cumsum(1).cos() for name, t in job.initial.items()})
        model, (x, _) = job.network.module.train(), job.federation.samples(ROWS)
        return not model(x).equal(model(x))

    assert (is_random(0), is_random(0.5)) == (False, True)


def test_the_template_drops_an_empty_input():
    prompter = Prompter(None, TEMPLATE, 9)
    assert prompter.prompt("Add {x}", "") == "### Instruction:\nAdd {x}\n\n### Response:\n"
    assert prompter.prompt("Add", "1 2") == "### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n"
    assert Prompter(None, "Q: {instruction}", 9).prompt("Add", "1 2") == "Q: Add\n\n1 2"


def test_a_long_prompt_loses_its_middle_and_the_answer_nothing(backbones):
    prepared = prepare(small(adapting(backbones("gpt2")), {"model.prompt_tokens": 4}))
    federation, tokenizer = prepared.job.federation, prepared.job.network.module.prompter.tokenizer
    for sample, answer in zip(federation.x, federation.answers, strict=True):
        prompt, kept = (tokenizer.decode(row[row >= 0]) for row in sample)
        assert (prompt, kept) == ("### Instruction: ### Response:", f"{answer} <end>")
    assert max(len(answer.split()) for answer in federation.answers) == 4
    assert prepared.notices == ["48 of 48 prompts lose their middle, to fit 4 tokens."]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (
            "gpt2",
            {"task.max_new_tokens": 60},
            r"takes 64 tokens, but a prompt has up to \d+ and an answer up to 60",
        ),
        ("gpt2", {"model.layers": "c_atn"}, "has no layer 'c_atn'. Did you mean 'c_attn'?"),
        ("gpt2", {"model.template": "{question}"}, "model.template: a template has {instruction}"),
        ("gpt2", {"model.size": 8}, "model.size does not apply"),
        ("gpt2", {"model": "mlp"}, "the data is text, which mlp cannot take"),
        ("gpt2", {"data": {"source": "digits"}, "task": None}, "takes instructions, but a sample has shape"),
        ("gpt2", {"task": "classification"}, "take task: generation"),
        ("gpt2", {"engine": "cohort"}, "cohort cannot run this model"),
        ("gpt2", {"eval.diagnostics": "distortion"}, "needs features, which generation lacks"),
        ("gpt2", {"personalize": "lora"}, "use ft in place of lora"),
        ("gpt2", {"personalize": "lp_ft"}, "lp_ft trains the head, but this model's is frozen"),
        ("vit", {"personalize": "adapter"}, "use ft in place of adapter"),
        ("vit", {"data.normalize.mean": 0.4}, "applies its backbone's own"),
        ("roberta", {}, "is an encoder, which sees the tokens that it should predict"),
        ("gpt2", {"model.backbone": "./nowhere"}, "nowhere is not a folder with a config.json"),
        ("vit", {"data": {"source": "word_games"}, "task": None}, "takes images, but the data is text"),
    ],
)
def test_what_does_not_fit_is_refused(kind, changes, message, backbones):
    with pytest.raises(rayfl.InputError, match=message):
        prepare(small(adapting(backbones(kind)), changes))


def test_a_backbones_own_code_and_pickles_are_never_run(backbones, tmp_path):
    folder = shutil.copytree(backbones("gpt2"), tmp_path / "own")
    torch.save({}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(rayfl.InputError, match=r"has no model.safetensors.*save_pretrained"):
        prepare(small(adapting(folder)))

    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Own"}})
    )
    with pytest.raises(rayfl.InputError, match=r"runs Python code of its own.*model.trust_remote_code"):
        prepare(small(adapting(folder)))
    assert not (tmp_path / "ran").exists()


def test_images_get_the_backbones_own_size_and_statistics(backbones, tmp_path):
    folder = shutil.copytree(backbones("vit"), tmp_path / "vit")
    stored = {"crop_size": {"height": 9, "width": 9}, "image_mean": [0, 0.5, 1], "image_std": [1, 2, 4]}
    (folder / "preprocessor_config.json").write_text(json.dumps(stored))
    model, seen = prepare(small(adapting(folder), {"model.pixels": [-1, 1]})).job.network.module, {}
    model.backbone.register_forward_pre_hook(lambda _, __, inputs: seen.update(inputs), with_kwargs=True)
    model(torch.ones(1, 1, 6, 6))  # white
    assert_close(seen["pixel_values"], torch.tensor([1, 0.25, 0]).view(1, 3, 1, 1).expand(1, 3, 9, 9))


def test_answers_that_rouge_cannot_see_and_a_lone_client_are_noticed(backbones, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"instruction": "cat", "output": "да"}) * 9)
    notices = prepare(
        small(adapting(backbones("gpt2")), {"data": {"source": tmp_path / "a.jsonl"}}, clients_per_round=1)
    ).notices
    assert "it is one client" in notices[0]
    assert "9 of 9 answers have no word of a-z" in notices[1]


def test_without_the_extra_it_says_what_to_install(backbones, monkeypatch):
    experiment = small(adapting(backbones("gpt2")))
    loading.load_config.cache_clear()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(rayfl.InputError, match=r"pip install '.\[llm\]'"):
        prepare(experiment)


def test_a_pretrained_model_learns_an_answers_form(run):
    backbone = "distilbert/distilgpt2"
    try:
        loading.load_backbone(loading.Origin.of(backbone, False), "float32", is_text=True)
    except rayfl.InputError as error:
        pytest.skip(f"needs a download: {error}")
    experiment = {
        "data": {
            "source": {"name": "word_games", "samples": 12},
            "subsample": {"classes": ["count", "kind"]},
            "partition": {"clients": 1},
            "split": {"val": 0, "test": 0.25},
        },
        "task": {"max_new_tokens": 3},
        "model": {"name": "hf", "backbone": backbone, "template": "{input}? {instruction}\n"},
        "algorithm": "fedit",
        "rounds": 1,
        "train": {"optimizer": "adamw", "lr": 0.01, "batch_size": 6, "epochs": 4},
    }
    result = run(read_experiment(experiment))
    assert (result.path / "model.safetensors").stat().st_size == pytest.approx(4 * 147_456, rel=0.01)
    assert result.results["fedit"]["test"]["loss"] < 2
    [answer] = result.model().generate("How many words are there?", "cat red soup")
    assert answer in ("two", "three", "four", "animal", "colour", "food")
