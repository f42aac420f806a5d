"""Tiny Hugging Face models with random weights, and experiments on them."""

import torch

from rayfl.data.sources import SOURCES
from rayfl.data.sources.source import Columns
from rayfl.models.foundation.prompts import TEMPLATE


def save_backbone(home, kind):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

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
