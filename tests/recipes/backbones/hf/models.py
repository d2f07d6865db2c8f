"""Tiny saved models of any type, and tasks on them."""

import transformers

from gacc.recipes.hf import HfTask
from tests.recipes import tiny
from tests.recipes.samples import write_text

MASKED = ("bert", "modernbert", "nomic_bert", "esm")


def auto_of(kind):
    return transformers.AutoModelForMaskedLM if kind in MASKED else transformers.AutoModelForCausalLM


def write(folder, kind):
    tiny.write(folder, kind, auto_of(kind), "masked" if kind in MASKED else "causal")


def task_of(folder, make=HfTask, **keys):
    data = {"path": write_text(folder / "text.txt"), "seq_len": 16}
    return make({"pretrained": str(folder), "dropout": 0, **keys}, data)
