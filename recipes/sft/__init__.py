"""Supervised fine-tuning of a causal language model on conversations."""

from gacc.recipes.sft.task import HfSft, LlamaSft, sft

__all__ = ["HfSft", "LlamaSft", "sft"]
