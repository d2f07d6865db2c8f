"""A checkpoint as files that other tools load."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gacc.launcher.checkpoint import adapter, signature
from gacc.launcher.checkpoint import base as bases
from gacc.launcher.checkpoint.destination import Destination, Form
from gacc.launcher.checkpoint.lazy_state import SHARD_BYTES, LazyState, LazyTensor
from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.checkpoint.rounding import RoundingLoss, rounded, rounded_lazily
from gacc.launcher.checkpoint.tensors import EXTRA
from gacc.launcher.errors import InputError
from gacc.launcher.io.progress import progress
from gacc.launcher.model import frozen, quantised
from gacc.launcher.model.first_weights import WeightSource
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.task.abilities import Exports, ExportsAdapter, supports, traits

log = logging.getLogger(__name__)

_CHUNK = 1 << 20
"""Elements that are rounded at once."""


def form_of(task: object) -> Form:
    """What `export` writes for `task`."""
    if task is None:
        return "plain"
    return "model" if traits(task).exports_model_folder else "own"


def export(
    reader: Reader,
    out: Destination,
    task: Exports | None = None,
    dtype: str | None = None,
    shard_bytes: int | None = None,
    base: WeightSource | None = None,
) -> None:
    """Writes the weights through the `export` of `task`, or with no task as safetensors under their own names.

    The adapters of a LoRA checkpoint are merged into `base`.
    """
    needs_a_dict = form_of(task) == "own"  # A user's own `export` may rely on a real dict.
    if needs_a_dict and shard_bytes is not None:
        raise InputError("--shard-size has no effect on the task's own export(). Leave it out, or add --plain.")
    loss = RoundingLoss(dtype) if dtype in ("bf16", "fp16") else None
    if reader.manifest.lora is None:
        tensors = _tensors(reader, dtype)
    else:
        merged = adapter.merged(_tensors(reader, None, base), reader.manifest, loss)
        tensors = _in_dtype(merged, dtype)
    if task is not None:
        signature.require_same(task, reader)
    with out.writing() as folder, progress("Writing the weights", _bytes(tensors)) as advance:
        state = LazyState(_counted(tensors, advance), shard_bytes or SHARD_BYTES)
        if task is None:
            state.save(folder)
        elif needs_a_dict:
            task.export(dict(state), folder)
        else:
            task.export(state, folder)
    warning = None if loss is None else loss.message()
    if warning:
        log.warning(warning)


def _bytes(tensors: Mapping[str, LazyTensor]) -> int:
    return sum(tensor.like.nbytes for tensor in set(tensors.values()))


def _counted(tensors: Mapping[str, LazyTensor], advance: Callable[[int], None]) -> dict[str, LazyTensor]:
    """The tensors, each of which reports its bytes when it is first read. Tied names still share one `LazyTensor`."""
    unread = set(tensors.values())

    def load(tensor: LazyTensor) -> Tensor:
        values = tensor.load()
        if tensor in unread:
            unread.remove(tensor)
            advance(tensor.like.nbytes)
        return values

    replacements = {tensor: LazyTensor(tensor.like, partial(load, tensor)) for tensor in unread}
    return {name: replacements[tensor] for name, tensor in tensors.items()}


def export_adapter(reader: Reader, out: Destination, task: object, dtype: str | None, base: WeightSource) -> None:
    """Writes a folder that `peft` loads, through the `export_adapter` of `task` if that has one."""
    found = adapter.PeftAdapter.of(_tensors(reader, None, base), reader.manifest)
    found = replace(found, tensors=_in_dtype(found.tensors, dtype))
    with out.writing() as folder:
        if supports(task, ExportsAdapter):
            signature.require_same(task, reader)
            task.export_adapter(found, folder)
        else:
            found.save(folder)
    if found.settings.quantised:
        log.warning("This adapter was trained on NF4 weights. %s", _advice_on_base(reader.manifest))


def _advice_on_base(manifest: Manifest) -> str:
    """How to get the base that a QLoRA adapter fits. `bitsandbytes` quantises only linear layers, and all of those."""
    assert manifest.lora is not None
    for name in manifest.lora.quantised:
        if len(manifest.tensors[name].shape) != 2 or name.rpartition(".")[2] != "weight":
            return (
                f"bitsandbytes leaves some of them in floats, such as {name}, so over its base the adapter gives other "
                "results. For the model that was trained, export without --adapter."
            )
    return (
        "Load its base with BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4'), as docs/lora.md shows, "
        "or export without --adapter. If the model has linear layers outside its blocks besides the head, such as "
        "BERT's pooler, or some in lora.also_train, name those and the head in llm_int8_skip_modules."
    )


def _tensors(reader: Reader, dtype: str | None, base: WeightSource | None = None) -> dict[str, LazyTensor]:
    """The checkpoint's `state_dict()`. Tied names share one `LazyTensor`."""
    manifest = reader.manifest
    digests = manifest.lora.base if manifest.lora else {}
    found = {}
    for name, stored in manifest.tensors.items():
        like = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="meta")
        if base is not None and name in digests:
            found[name] = LazyTensor(like.float(), partial(_read_frozen, reader, base, name, digests[name]))
        elif dtype is None or not like.is_floating_point() or like.dtype == DTYPES[dtype]:
            found[name] = LazyTensor(like, partial(reader.whole, name))
        else:
            found[name] = LazyTensor(like.to(DTYPES[dtype]), partial(_read_rounded, reader, name, like, DTYPES[dtype]))
    names = [name for name in (*found, *manifest.aliases) if not name.endswith(EXTRA)]
    return {name: found[reader.stored_name(name)] for name in names}


def _read_frozen(reader: Reader, base: WeightSource, name: str, digest: str) -> Tensor:
    """A tensor of the base as the adapter was trained on it, which for a quantised one is dequantised."""
    values = torch.zeros(reader.manifest.tensors[name].shape, device="cpu")
    if frozen.digest(base, name, values.numel(), values.view(-1)) != digest:
        raise bases.changed(reader, [name])
    settings = reader.manifest.lora
    assert settings is not None
    if name in settings.quantised:
        quantised.round_(values, name in settings.quantised_transposes)
    return values


def _in_dtype(tensors: Mapping[str, LazyTensor], dtype: str | None) -> dict[str, LazyTensor]:
    """The tensors, with the floating-point ones rounded. Tied names still share one `LazyTensor`."""
    if dtype is None:
        return dict(tensors)
    replacements = {
        tensor: rounded_lazily(name, tensor, DTYPES[dtype])
        for name, tensor in tensors.items()
        if tensor.like.is_floating_point()
    }
    return {name: replacements.get(tensor, tensor) for name, tensor in tensors.items()}


def _read_rounded(reader: Reader, name: str, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Reads a tensor in another dtype, a chunk at a time, so that it is never whole in both."""
    values = torch.empty(like.numel(), dtype=dtype, device="cpu")
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        exact = torch.zeros_like(chunk, dtype=like.dtype)
        reader.fill(name, start, exact)
        chunk.copy_(rounded(name, exact, dtype))
    return values.view(like.shape)
