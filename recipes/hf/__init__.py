"""Any masked or causal language model of `transformers`."""

from gacc.recipes.hf.task import HfTask

__all__ = ["HfTask"]
