"""GPT-2, trained to predict the next token."""

from gacc.recipes.gpt.task import GptTask

__all__ = ["GptTask"]
