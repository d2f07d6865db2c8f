"""Matching the tensors in a model's files to the parameters of the native Llama. Only headers are read."""

from collections.abc import Iterable

import torch

from gacc.recipes.backbones.llama.model import Llama
from gacc.recipes.backbones.llama.shape import Shape
from gacc.recipes.hub.original import Spelling
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import StoredTensor, read_headers
from gacc.recipes.hub.weights import LoadReport

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_BODY = ("embed_tokens.", "layers.", "norm.", "rotary_emb.")
"""How names start in a file that holds only the body."""
_OTHER_HEADS = ("score.", "qa_outputs.")
_ROTARY_TABLE = ".rotary_emb.inv_freq"
"""Older files hold it."""


def stored_tensors(source: Pretrained, shape: Shape) -> dict[str, StoredTensor]:
    """The stored tensor for each parameter of a model of `shape`. Empty if there are no weights to read."""
    if (found := read_headers(source)) is None:
        return {}
    stored = {_canonical(name): tensor for name, tensor in found.items()}
    wanted = _shapes(shape)
    # A tied weight may be stored under either name, or both.
    if shape.tied and (head := stored.pop(HEAD, None)):
        embedding = stored.setdefault(EMBEDDING, head)
        if embedding is not head and not embedding.equals(head):
            raise source.error(
                f"its config.json ties {HEAD} to {EMBEDDING}, and its weights hold two that differ. "
                "Set tie_word_embeddings to false in that file."
            )
    unused = spelling(stored, shape, keeps_head=False).unused
    report = LoadReport(unused=[name for name in unused if not name.endswith(_ROTARY_TABLE)])
    for name, size in wanted.items():
        if name not in stored:
            report.missing.append(name)
            continue
        stored[name].require_unquantised()
        if stored[name].shape != size:
            report.misshapen.append((name, stored[name].shape, size))
    report.enforce(source, head=())
    return {name: stored[name] for name in wanted}


def spelling(names: Iterable[str], shape: Shape, keeps_head: bool) -> Spelling:
    """How the stored `names` relate to a model of `shape`. Unless `keeps_head`, they were saved for another task."""
    used = {*_shapes(shape), HEAD}
    unused = [name for name in names if _canonical(name) not in used]
    return Spelling(_canonical, [name for name in unused if keeps_head or not name.startswith(_OTHER_HEADS)], "model.")


def _canonical(name: str) -> str:
    return f"model.{name}" if name.startswith(_BODY) else name


def _shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(parameter.shape) for name, parameter in Llama(shape).named_parameters()}
