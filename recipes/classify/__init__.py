"""An encoder or a decoder, fine-tuned to give each text, or pair of texts, a label, several labels or a number."""

from gacc.recipes.classify.task import classifier

__all__ = ["classifier"]
