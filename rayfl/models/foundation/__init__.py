"""Frozen Hugging Face models with low-rank adapters."""
