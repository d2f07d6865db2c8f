"""Matching the tensors in a model's files to the parameters of the native Llama. Only headers are read."""

import re

import torch

from gacc.recipes.llama.model import Llama
from gacc.recipes.llama.shape import Shape
from gacc.recipes.pretrained.source import Pretrained
from gacc.recipes.pretrained.stored import StoredTensor, read_headers
from gacc.recipes.pretrained.weights import LoadReport

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_BODY = ("embed_tokens.", "layers.", "norm.", "rotary_emb.")
"""How names start in a file that holds only the body."""
_IGNORED = re.compile(r"\.rotary_emb\.inv_freq$|^(score|qa_outputs)\.")
"""Stored tensors that may go unused without a warning: the rotary table of older files, and other tasks' heads."""


def stored_tensors(source: Pretrained, shape: Shape) -> dict[str, StoredTensor]:
    """The stored tensor for each parameter of a model of `shape`. Empty if there are no weights to read."""
    if (found := read_headers(source)) is None:
        return {}
    stored = {f"model.{name}" if name.startswith(_BODY) else name: tensor for name, tensor in found.items()}
    with torch.device("meta"):
        wanted = {name: tuple(parameter.shape) for name, parameter in Llama(shape).named_parameters()}
    # A tied weight may be stored under either name, or both.
    if shape.tied and (head := stored.pop(HEAD, None)):
        embedding = stored.setdefault(EMBEDDING, head)
        if embedding is not head and not embedding.equals(head):
            raise source.error(
                f"its config.json ties {HEAD} to {EMBEDDING}, and its weights hold two that differ. "
                "Set tie_word_embeddings to false in that file."
            )
    report = LoadReport(unused=[name for name in stored if name not in wanted and not _IGNORED.search(name)])
    for name, size in wanted.items():
        if name not in stored:
            report.missing.append(name)
            continue
        stored[name].require_unquantised()
        if stored[name].shape != size:
            report.misshapen.append((name, stored[name].shape, size))
    report.enforce(source, head=())
    return {name: stored[name] for name in wanted}
