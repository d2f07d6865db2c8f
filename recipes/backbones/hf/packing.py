"""Keeping packed sequences apart in a `transformers` model, through its interface for attention functions."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.model import blocks
from gacc.launcher.task import Batch
from gacc.recipes.backbones.attention import Visibility, attend
from gacc.recipes.backbones.hf import delta_net, mixers, reach, relay, towers, trials
from gacc.recipes.backbones.packing import Packing

NAME = "gacc_packed"
_UNMASKED = "gacc_unmasked"
_PROBE = "gacc_probe"
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "global", "mlp", "moe"}
_MIXER_LAYERS = {"linear_attention", "mamba", "recurrent", "conv", "hybrid", "hybrid_sliding", "indexed_attention"}
"""A model with any other kind of layer is not packed: it may mix tokens further apart than the trial's."""
_BIASES = ("position_bias", "alibi_slopes")


class Unpackable(Exception):
    """Why a model cannot keep packed sequences apart."""


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """Takes tensors [batch, heads, length, head_dim]. `transformers` makes no mask for a function that it lacks."""
    if mixers.is_indexed(module):
        return _indexed_attention(module, query, key, value, attention_mask, **options)
    if any(options.get(name) is not None for name in _BIASES):
        raise Unpackable("its attention has a bias")
    if attention_mask is not None or query.size(2) != key.size(2):
        raise Unpackable("its attention has a mask of its own")
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    window, chunk = reach.of(module, options)
    packing = options.get("packing") or relay.current
    rate = options.get("dropout") or 0.0
    cap = options.get("softcap")
    sinks = options.get("s_aux")

    def on_whole_rows(query: Tensor, key: Tensor, value: Tensor, heads: slice | None = None) -> Tensor:
        visible = (
            Visibility.of(query, packing, window) if chunk is None else Visibility.in_chunks(query, packing, chunk)
        )
        own_sinks = sinks if sinks is None or heads is None else sinks[heads]
        return attend(query, key, value, visible, rate, options.get("scaling"), cap=cap, sinks=own_sinks)

    ulysses = getattr(module, "ulysses", None)
    mixed = on_whole_rows(query, key, value) if ulysses is None else ulysses(query, key, value, on_whole_rows)
    return mixed.contiguous(), None


def _indexed_attention(module: nn.Module, *tensors: Tensor | None, **options: Any) -> Any:
    """The library's own attention, under the mask of the keys that were picked. It gets one sequence at a time."""
    if options.get("s_aux") is None and options.get("softcap") is None:
        return _transformers().AttentionInterface()["sdpa"](module, *tensors, **options)
    return vars(inspect.getmodule(module))["eager_attention_forward"](module, *tensors, **options)


def _transformers() -> Any:
    return importlib.import_module("transformers")


def inputs(batch: Batch) -> dict[str, Any]:
    """The arguments of a language model's forward."""
    arguments: dict[str, Any] = {"input_ids": batch["tokens"]}
    packing = Packing.of(batch)
    if packing is not None:
        arguments |= {"position_ids": packing.positions, "packing": packing}
    if "own_position_ids" in batch:  # Ranks split the row.
        arguments["position_ids"] = batch["own_position_ids"]
    return arguments


def has_cap_or_sinks(model: Any) -> bool:
    """Whether the model is to have gacc's attention even on rows that are not packed.

    Its own would keep every score, or in some versions of `transformers` leave the cap out.
    """
    return _has_cap(model) or any(getattr(layer, "sinks", None) is not None for layer in attention_layers(model))


def _has_cap(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))


def enable(model: Any) -> str:
    """Makes the model keep packed sequences apart. Returns the name of the attention function that it had."""
    if _has_cap(model):
        model.config._attn_implementation = "eager"  # Torch's fused attention takes no cap.
    layers = attention_layers(model)
    own_mixers = list(mixers.find(model))
    require_packable(model)
    for layer in layers:
        reach.note(layer)
    taken_apart = [mixer for mixer in own_mixers if not delta_net.is_gated_delta_net(mixer)]
    for mixer in taken_apart:
        mixers.install(mixer)
    mixing = {*layers, *own_mixers}
    mixing_blocks = [block for block in blocks.listed(model) if not mixing.isdisjoint(block.modules())]
    if taken_apart or not all(map(_passes_keywords_on, set(map(type, mixing_blocks)))):
        relay.install([model, *mixing_blocks])
    for module in model.modules():
        if hasattr(module, "create_position_ids_from_input_ids") and hasattr(module, "word_embeddings"):
            relay.install([model])
            module.register_forward_pre_hook(_count_from_padding_id, with_kwargs=True)
    _transformers().AttentionInterface.register(NAME, _attention)
    before = str(model.config._attn_implementation)
    model.config._attn_implementation = NAME
    return before


def require_packable(model: Any) -> None:
    """Raises for what can be told without weights."""
    layers = attention_layers(model)
    own_mixers = list(mixers.find(model))
    config = model.config.get_text_config()
    for kind in getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ():
        if kind not in _PLAIN_LAYERS and not (kind in _MIXER_LAYERS and own_mixers):
            raise Unpackable(f"it has {kind} layers")
    if not layers and not own_mixers:
        raise Unpackable("its attention cannot be replaced")
    if any(getattr(mixer, "store_full_length_kv", False) for mixer in own_mixers):
        raise Unpackable("its indexed attention shares keys between layers")
    if layers and not model.is_backend_compatible() and "position_ids" not in _code(model).co_varnames:
        raise Unpackable("it takes no position ids")
    for layer in layers:
        if getattr(config, "alibi", False) or not set(_BIASES).isdisjoint(_code(layer).co_varnames):
            raise Unpackable("its attention has a bias")
        if hasattr(layer, "prepare_dynamic_mask"):
            raise Unpackable("its attention has a mask of its own")


def _code(module: nn.Module) -> CodeType:
    code: CodeType = inspect.unwrap(type(module).forward).__code__
    return code


def attention_layers(model: nn.Module) -> list[nn.Module]:
    """The modules of the language model that take their attention function from the library's interface."""
    modules = [module for name, module in model.named_modules() if not towers.is_in_one(name)]
    return [module for module in modules if "ALL_ATTENTION_FUNCTIONS" in _code(module).co_names]


def _passes_keywords_on(block: type[nn.Module]) -> bool:
    """Whether a block's forward takes any keywords, and gives them to a layer."""
    return inspect.getsource(block.forward).count("**kwargs") > 1


def _count_from_padding_id(embeddings: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """RoBERTa and its kin number their positions from the padding id, and skip the tokens that have that id."""
    if relay.current is None:
        return None
    sequences = options["input_ids"].split(list(relay.current.lengths), 1)
    positions = [embeddings.create_position_ids_from_input_ids(ids, embeddings.padding_idx) for ids in sequences]
    return args, options | {"position_ids": torch.cat(positions, 1)}


def disable(model: Any, before: str) -> None:
    """Gives the model its own attention back. The rest of what `enable` does acts only on a packed row."""
    model.config._attn_implementation = before


@contextlib.contextmanager
def without_causal_mask(model: Any) -> Iterator[None]:
    """Makes a forward on fake tensors leave the causal mask to torch's attention, as one on real tensors does.

    With no values, `transformers` cannot see that a row is one sequence, and makes a mask of the length squared. It
    makes none for an attention function under a name that it does not know. A window needs its mask in any case.
    """
    config = model.config.get_text_config()
    is_full = set(getattr(config, "layer_types", None) or ()) <= {"full_attention"} and not _has_sliding_layers(config)
    if model.config._attn_implementation != "sdpa" or not (is_full and model.is_backend_compatible()):
        yield
        return
    interface = _transformers().AttentionInterface
    interface.register(_UNMASKED, interface()["sdpa"])
    model.config._attn_implementation = _UNMASKED
    try:
        yield
    finally:
        disable(model, "sdpa")


def verify(model: Any, logits: trials.Logits, rows: Tensor, before: str, dtype: torch.dtype) -> None:
    """Raises unless two sequences give, packed, what the model's own attention gives for each alone."""
    cut = (rows.size(1) + 2) // 2  # Unequal lengths show a layer that takes one sequence's tensors for another's.
    packing = Packing.with_lengths([cut, rows.size(1)], rows.device)

    def packed_after(first: Tensor) -> Tensor:
        """The logits of the start of `first` and of the second row, packed in that order."""
        tokens = torch.cat([first[:cut], rows[1]])[None]
        return logits({"tokens": tokens, **packing.fields()})[0].float()

    disable(model, before)
    alone = logits({"tokens": rows}).float()
    model.config._attn_implementation = NAME
    try:
        packed = packed_after(rows[0])
    except LookupError:
        raise Unpackable("it fails on a packed row") from None
    change = packed - packed_after(rows[1])
    # The second row has followed other tokens, which only experts' rounding may notice.
    if change[cut:].norm() > max(1e-5, trials.rounding(model, dtype)) * change[:cut].norm():
        raise Unpackable("a packed sequence would see the one before it")
    if trials.differ(packed, torch.cat([alone[0, :cut], alone[1]]), dtype):
        raise Unpackable("it gives other logits when packed")
    _verify_reach(model, logits, rows)


def why_unshared(model: Any) -> str | None:
    """Why packed sequences cannot share their first tokens, as far as that can be told without weights."""
    for mixer in mixers.find(model):
        return f"its {type(mixer).__name__} layers take each sequence whole"
    if "chunked_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ()):
        return "its attention goes by chunks"
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        return "it numbers its positions itself"
    return None


def try_sharing(logits: trials.Logits, rows: Tensor, dtype: torch.dtype) -> str | None:
    """Why a second sequence cannot go on from the first half of another. None if it then has the same logits."""
    length = rows.size(1)
    half = length // 2

    def last_logits(second: Tensor, shared: list[int] | None) -> Tensor:
        packing = Packing.with_lengths([length, len(second)], rows.device, shared)
        return logits({"tokens": torch.cat([rows[0], second])[None], **packing.fields()})[0, half - length :].float()

    expected = last_logits(torch.cat([rows[0, :half], rows[1, half:]]), None)
    if trials.differ(last_logits(rows[1, half:], [0, half]), expected, dtype):
        return "it gives other logits after a shared prompt"
    return None


def _verify_reach(model: Any, logits: trials.Logits, rows: Tensor) -> None:
    """A trial is too short to show a window or a chunk. This one lets the model make its masks, and reads them."""
    masks = reach.Masks()

    def probe(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        if mixers.is_indexed(module):
            return _attention(module, query, key, value, attention_mask, **options)
        if masks.reach(attention_mask) is None:
            raise Unpackable("its attention has a mask of its own")
        if masks.reach(attention_mask) != reach.of(module, options):
            raise Unpackable("its masks have other windows than its layers")
        return _attention(module, query, key, value, None, **options)

    _transformers().AttentionInterface.register(_PROBE, probe)
    _transformers().AttentionMaskInterface.register(_PROBE, masks)
    model.config._attn_implementation = _PROBE
    try:
        logits({"tokens": rows})
    finally:
        model.config._attn_implementation = NAME


def _has_sliding_layers(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(config, "sliding_window", None)) and "sliding_attention" in layer_types
