"""An encoder, fine-tuned to give each row a label."""

from gacc.recipes.classify.task import classifier

__all__ = ["classifier"]
