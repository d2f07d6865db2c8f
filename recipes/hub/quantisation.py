"""How a model's `config.json` says that its weights are quantised. This is known before any weight is fetched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Block = tuple[int | None, int | None]
"""The rows and columns that share one scale. None stands for all of them."""

WHOLE_MATRIX: Block = (None, None)
_ROW: Block = (1, None)
_DEFAULT_BLOCKS: dict[str, tuple[Block, ...]] = {"fp8": ((128, 128), WHOLE_MATRIX), "mxfp8": ((1, 32),)}
"""For a config with no `weight_block_size`."""
_PLAIN_FORMATS = ("float-quantized", "naive-quantized")
"""The formats of `compressed-tensors` that neither pack nor reorder the weights."""
_USUAL_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "gguf": "GGUF", "hqq": "HQQ", "aqlm": "AQLM", "exl2": "EXL2"}


@dataclass(frozen=True)
class Quantisation:
    method: Literal["fp8", "compressed-tensors fp8", "mxfp4", "bitsandbytes 4-bit"]
    blocks: tuple[Block, ...] = ()
    """For fp8, the blocks that a matrix may have."""


class Unreadable(Exception):
    """Raised with the problem, for a quantisation that gacc cannot read."""


def refusal(name: str) -> str:
    return (
        f"it is quantised with {name}, which gacc cannot read. Name the unquantised model, or one in fp8, mxfp4 or "
        "bitsandbytes 4-bit. For QLoRA, lora.quantize=nf4 quantises any of those."
    )


def declared(config: Mapping[str, Any]) -> Quantisation | None:
    """None if the config declares none. Raises `Unreadable`."""
    settings = _settings(config)
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise _invalid("quantization_config", settings)

    method = str(settings.get("quant_method")).lower()
    if settings.get("load_in_8bit"):
        raise Unreadable(refusal("bitsandbytes 8-bit"))
    if settings.get("load_in_4bit") or method == "bitsandbytes":  # Older files name no method.
        return Quantisation("bitsandbytes 4-bit")
    if method == "mxfp4":
        return Quantisation("mxfp4")
    if method in _DEFAULT_BLOCKS:
        return Quantisation("fp8", _fp8_blocks(settings, method))
    if method == "compressed-tensors":
        return Quantisation("compressed-tensors fp8", _compressed_blocks(settings))
    if settings.get("quant_method"):
        raise Unreadable(refusal(_USUAL_NAMES.get(method, method)))
    if "quantization" in config:  # MLX repeats its settings under this key.
        raise Unreadable(refusal("MLX"))
    raise Unreadable("its config.json has a quantization_config with no quant_method. Name the unquantised model.")


def _settings(config: Mapping[str, Any]) -> Any:
    """Looks where `transformers` does, and then under the older key of `compressed-tensors`."""
    for each in config, config.get("text_config"):
        if isinstance(each, Mapping) and each.get("quantization_config"):
            return each["quantization_config"]
    older = config.get("compression_config")
    return older if isinstance(older, dict) and older.get("config_groups") else None


def _fp8_blocks(settings: Mapping[str, Any], method: str) -> tuple[Block, ...]:
    if "weight_block_size" not in settings:
        return _DEFAULT_BLOCKS[method]
    if settings["weight_block_size"] is None:
        return (WHOLE_MATRIX,)
    return (_block(settings, "weight_block_size"),)


def _compressed_blocks(settings: Mapping[str, Any]) -> tuple[Block, ...]:
    if settings.get("format") not in _PLAIN_FORMATS:
        raise Unreadable(refusal(f"compressed-tensors in the format {settings.get('format')}"))
    if settings.get("transform_config"):
        raise Unreadable(refusal("compressed-tensors and a transform_config"))
    sparsity = settings.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise Unreadable(refusal(f"compressed-tensors in the format {sparsity['format']}"))

    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise _invalid("config_groups", groups)
    schemes = [group.get("weights") for group in groups.values()]
    return tuple(_compressed_block(scheme) for scheme in schemes if isinstance(scheme, dict))


def _compressed_block(scheme: Mapping[str, Any]) -> Block:
    kind = f"{scheme.get('type')}{scheme.get('num_bits')}"
    if kind != "float8":
        raise Unreadable(refusal(f"compressed-tensors {kind}"))
    if not scheme.get("symmetric", True):
        raise Unreadable(refusal("compressed-tensors and zero points"))
    strategy = scheme.get("strategy")
    if strategy == "tensor":
        return WHOLE_MATRIX
    if strategy == "channel":
        return _ROW
    if strategy == "block":
        return _block(scheme, "block_structure")
    raise Unreadable(refusal(f"compressed-tensors and the strategy {strategy}"))


def _block(settings: Mapping[str, Any], key: str) -> Block:
    sizes = settings.get(key)
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise _invalid(key, sizes)
    return sizes[0], sizes[1]


def _invalid(key: str, value: object) -> Unreadable:
    return Unreadable(f"its config.json has {key}={value!r}, which is not a valid value. Mend that file.")
