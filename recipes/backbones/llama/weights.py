"""Matching the tensors in a model's files to the parameters of the native Llama. Only headers are read."""

from collections.abc import Iterable

import torch

from gacc.recipes.backbones.llama import config
from gacc.recipes.backbones.llama.model import Llama
from gacc.recipes.backbones.llama.shape import LlamaShape
from gacc.recipes.hub.headers import read_headers
from gacc.recipes.hub.original import Spelling
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import StoredTensor
from gacc.recipes.hub.weights import LoadReport, refuse_tying

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_BODY = ("embed_tokens.", "layers.", "norm.", "rotary_emb.")
"""How names start in a file that holds only the body."""
_OTHER_HEADS = ("score.", "qa_outputs.")
_ROTARY_TABLE = ".rotary_emb.inv_freq"
"""A buffer that older files hold. It goes unused without a warning."""


def stored_tensors(source: Pretrained, shape: LlamaShape) -> dict[str, StoredTensor]:
    """The stored tensor for each parameter of a model of `shape`. Empty if there are no weights to read."""
    found = read_headers(source)
    if found is None:
        return {}
    stored = {_canonical(name): tensor for name, tensor in found.items()}
    wanted = _shapes(shape)
    if shape.tied:
        _merge_tie(stored, source)
    unused = spelling(stored, shape, keeps_head=False).unused
    report = LoadReport(unused=[name for name in unused if not name.endswith(_ROTARY_TABLE)])
    for name, size in wanted.items():
        if name not in stored:
            report.missing.append(name)
            continue
        stored[name].require_unquantised()
        if stored[name].shape != size:
            report.misshapen.append((name, stored[name].shape, size))
    report.enforce(source, head=(), shapes_of=lambda other: _shapes(config.read(other)))
    return {name: stored[name] for name in wanted}


def _merge_tie(stored: dict[str, StoredTensor], source: Pretrained) -> None:
    """Leaves the tied weight under the embedding's name. A file may hold it under either name, or both."""
    if HEAD not in stored:
        return
    head = stored.pop(HEAD)
    if EMBEDDING not in stored:
        stored[EMBEDDING] = head
    elif not stored[EMBEDDING].equals(head):
        refuse_tying(source)
        raise source.error(
            f"its config.json ties {HEAD} to {EMBEDDING}, and its weights hold two that differ. "
            "Set tie_word_embeddings to false in that file."
        )


def spelling(names: Iterable[str], shape: LlamaShape, keeps_head: bool) -> Spelling:
    """How the stored `names` relate to a model of `shape`. Unless `keeps_head`, they were saved for another task."""
    used = {*_shapes(shape), HEAD}
    unused = [name for name in names if _canonical(name) not in used]
    if not keeps_head:
        unused = [name for name in unused if not name.startswith(_OTHER_HEADS)]
    return Spelling(_canonical, unused, prefix="model.")


def _canonical(name: str) -> str:
    return f"model.{name}" if name.startswith(_BODY) else name


def _shapes(shape: LlamaShape) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(parameter.shape) for name, parameter in Llama(shape).named_parameters()}
