"""Tiny Hugging Face models with random weights, and experiments on them."""

import csv
import random

import torch

from rayfl.data.sources import SOURCES
from rayfl.data.sources.source import Columns
from rayfl.models.foundation.prompts import TEMPLATE

ENCODERS = ("bert", "distilbert", "mpnet", "convbert")
TOPICS = {"pets": ["cat", "dog", "fox"], "food": ["soup", "rice", "cake"], "sky": ["sun", "moon", "star"]}
FILLERS = ["the", "a", "red", "old", "big"]


def save_backbone(home, kind):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    if kind in ENCODERS:
        return save_encoder(home / kind, kind)
    texts = SOURCES.parse("word_games").load(Columns(), 0).x.ravel().tolist()
    words = ["<end>", "<pad>", "<unknown>", *sorted({*" ".join([*texts, TEMPLATE]).split()})]
    tokens = {"vocab_size": len(words), "eos_token_id": 0, "initializer_range": 0.2}
    layers = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    kinds = {
        "gpt2": ("GPT2LMHeadModel", tokens | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}),
        "llama": ("LlamaForCausalLM", tokens | layers | {"num_key_value_heads": 1}),
        "t5": (
            "T5ForConditionalGeneration",
            tokens | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
        ),
        "roberta": ("RobertaForMaskedLM", tokens | layers),
        "vit": ("ViTModel", layers | {"image_size": 6, "patch_size": 3, "initializer_range": 0.2}),
    }
    model, options = getattr(transformers, kinds[kind][0]), kinds[kind][1]
    options |= {"pad_token_id": 1, "decoder_start_token_id": 3} if kind == "t5" else {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model(model.config_class(**options)).save_pretrained(home / kind)
    if kind != "vit":
        tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        special = {"eos_token": "<end>"} | ({"pad_token": "<pad>"} if kind == "t5" else {})
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
            home / kind
        )
    return home / kind


def save_encoder(folder, kind):
    """It takes 24 positions. Its padding token is number 1, and number 0 is a word."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = [FILLERS[0], "[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLERS[1:]]
    words += [word for topic in TOPICS.values() for word in topic]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 32}
    sizes |= {"embedding_size": 16} if kind == "convbert" else {}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(words),
        max_position_embeddings=24,
        pad_token_id=1,
        initializer_range=0.2,
        **sizes,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 3), ("[SEP]", 4)]
    )
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    inputs = ["input_ids", *(["token_type_ids"] if kind == "bert" else []), "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=inputs, **special
    ).save_pretrained(folder)
    return folder


def write_sentences(path, rows=120):
    """`text` has words of its label's topic, among fillers. `reply` has only fillers."""
    draw, table = random.Random(0), [("text", "reply", "label", "site")]
    for n in range(rows):
        topic = list(TOPICS)[n % 3]
        words = draw.choices(TOPICS[topic], k=2) + draw.choices(FILLERS, k=draw.randrange(5))
        reply = draw.choices(FILLERS, k=1 + draw.randrange(3))
        table.append((" ".join(draw.sample(words, len(words))), " ".join(reply), topic, f"s{n // 3 % 3}"))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(table)
    return path


def classifying(backbone, table, text="text", **options):
    """Overrides of `small`, for an encoder on the table of `write_sentences`."""
    return {
        "data": {"source": str(table), "text": text, "client": "site"},
        "model": {"name": "hf", "backbone": str(backbone), **options},
        "train": {"optimizer": "adamw", "lr": 0.02, "batch_size": 8},
        "clients_per_round": 3,
        "rounds": 2,
        "engine": "auto",
    }


def adapting(backbone):
    """Overrides of `small`, for images or for text."""
    changes = {
        "model": {"name": "hf", "backbone": str(backbone), "rank": 2},
        "train": {"optimizer": "adamw", "lr": 0.02, "batch_size": 8},
        "clients_per_round": 3,
        "rounds": 2,
        "engine": "auto",
    }
    if backbone.name == "vit":
        return changes | {"data.partition.clients": 4, "data.source.samples": 80}
    data = {"source": {"name": "word_games", "samples": 12}, "split": {"val": 0, "test": 0.3}}
    return changes | {"data": data, "task": {"name": "generation", "max_new_tokens": 3}}
