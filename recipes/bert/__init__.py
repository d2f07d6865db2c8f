"""BERT, trained as a masked language model."""

from gacc.recipes.bert.task import BertTask

__all__ = ["BertTask"]
