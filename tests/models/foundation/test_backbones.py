"""Backbones as people publish them: with a chat format, with code of their own, or with keys left out."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch

import rayfl
from rayfl.runner.preparation import prepare
from tests.backbones import adapting
from tests.support import assert_close, small

pytestmark = pytest.mark.slow

CHAT = (
    "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} <done> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
OWN_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel

from .scaling import scaled


class OwnConfig(GPT2Config):
    model_type = "own"


class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig

    def forward(self, input_ids=None, attention_mask=None, **options):
        output = super().forward(input_ids, attention_mask=attention_mask, **options)
        output.logits = scaled(output.logits)
        return output
"""


def edit(path, without=(), **changes):
    stored = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in stored.items() if key not in without}))


@pytest.fixture
def chatting(backbones, tmp_path):
    """A folder whose turns end in <done>, and whose generation also stops at the plain word "fox"."""
    import transformers

    folder = shutil.copytree(backbones("llama"), tmp_path / "chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<user>", "<assistant>", "<done>"], special_tokens=True)
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<end>", "fox"])
    model.save_pretrained(folder)
    return folder


def language_model(folder, **options):
    prepared = prepare(small(adapting(folder), {f"model.{key}": value for key, value in options.items()}))
    return prepared.job.network.module.eval(), prepared.notices


def sample_of(model):
    [sample], _ = model.prompter.encode([("red", "cat", "cat red")])
    return [model.prompter.tokenizer.decode(row[row >= 0]) for row in sample]


def test_a_sample_is_in_the_chat_format_unless_the_experiment_has_its_own(chatting):
    model, notices = language_model(chatting)
    assert sample_of(model) == ["<user> red cat <done> <assistant>", "cat red <done>"]
    assert notices == ["Prompts are in the backbone's chat format. model.chat=false turns that off."]
    assert sample_of(language_model(chatting, template="{input} {instruction}")[0]) == [
        "cat red",
        "cat red <end>",
    ]
    plain = "### Instruction: red ### Input: cat ### Response:"
    assert sample_of(language_model(chatting, chat=False)[0]) == [plain, "cat red <end>"]


@pytest.mark.parametrize(
    ("stop", "chat", "answer"),
    [("<end>", True, "red"), ("<done>", True, "red"), ("fox", True, "red"), ("fox", False, "red fox cat")],
)
def test_an_answer_ends_at_any_of_the_stop_tokens(stop, chat, answer, chatting):
    model, _ = language_model(chatting, chat=chat)
    tokens = iter(model.prompter.tokenizer.convert_tokens_to_ids(["red", stop, "cat"]))

    def dictate(layer, inputs, logits):
        return torch.zeros_like(logits).index_fill(-1, torch.tensor(next(tokens)), 1)

    model.backbone.get_output_embeddings().register_forward_hook(dictate)
    assert model.generate("cat", max_new_tokens=3) == [answer]


def test_a_chat_template_that_fails_is_refused(chatting):
    (chatting / "chat_template.jinja").write_text("{{ raise_exception('no system turn') }}")
    with pytest.raises(rayfl.InputError, match=r"template fails \(no system turn\). Set model.chat: false"):
        language_model(chatting)


def test_a_decoder_with_no_start_token_starts_with_padding(backbones, tmp_path):
    import transformers

    folder = shutil.copytree(backbones("t5"), tmp_path / "t5")
    for name in ("config.json", "generation_config.json"):
        edit(folder / name, without=["decoder_start_token_id"])
    model, _ = language_model(folder)
    x, _ = model.prompter.encode([("red", "cat", "cat red")])
    prompt, answer = (row[row >= 0][None] for row in torch.from_numpy(x[0]).long())
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    theirs.config.decoder_start_token_id = theirs.config.pad_token_id
    assert_close(model(torch.from_numpy(x))[0], theirs(input_ids=prompt, labels=answer).loss)
    assert len(model.generate(["red", "cat"])) == 2


def test_the_hub_is_not_asked_to_convert_a_repository_of_pickles(backbones, tmp_path, monkeypatch):
    from huggingface_hub import constants
    from transformers import modeling_utils

    home, commit = tmp_path / "models--someone--old", "0" * 40
    folder = shutil.copytree(backbones("gpt2"), home / "snapshots" / commit)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    # The files come from this cache, while the code that would ask for a conversion thinks that it is online.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "auto_conversion", convert := Mock())
    with pytest.raises(rayfl.InputError, match=r"someone/old has no model\.safetensors.*save_pretrained"):
        language_model(folder, backbone="someone/old")
    convert.assert_not_called()


def test_a_backbones_own_code_reaches_the_actors(backbones, tmp_path, run, two_actors, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(backbones("gpt2"), tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    (folder / "scaling.py").write_text("def scaled(logits):\n    return logits / 2\n")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    experiment = small(adapting(folder), {"model.trust_remote_code": True}, rounds=1)
    here, there = run(experiment), run(experiment, on=two_actors)
    assert (here.fingerprint, here.results) == (there.fingerprint, there.results)
    assert type(here.model().backbone).__name__ == "OwnModel"
