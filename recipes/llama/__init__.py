"""The Llama family (llama, mistral, qwen2 and qwen3), trained to predict the next token."""

from gacc.recipes.llama.task import LlamaTask, causal_lm

__all__ = ["LlamaTask", "causal_lm"]
