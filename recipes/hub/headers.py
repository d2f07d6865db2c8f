"""The list of a model's stored tensors, in which a quantised one and its scales appear as one tensor of floats."""

from gacc.recipes.hub import quantisation
from gacc.recipes.hub.quantised import bnb, fp8, mxfp4
from gacc.recipes.hub.quantised.parts import Parts
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import StoredTensor, headers_in

_FINDERS = {
    "fp8": fp8.find,
    "compressed-tensors fp8": fp8.find,
    "mxfp4": mxfp4.find,
    "bitsandbytes 4-bit": bnb.find,
}
_SIGNS = {
    **dict.fromkeys(bnb.STATES, "bitsandbytes 4-bit"),
    **dict.fromkeys(("_proj_blocks", "_proj_scales"), "mxfp4"),
}
"""Endings of names that only these methods give."""
_SIGNS_OF_OTHERS = {".qweight": "GPTQ or AWQ", ".SCB": "bitsandbytes 8-bit", ".weight_packed": "packed integers"}
"""Endings of names that show a method which gacc cannot read."""


def read_headers(source: Pretrained) -> dict[str, StoredTensor] | None:
    """Each stored tensor by its unwrapped name, or None if there are no weights to read.

    Every file is opened, so every rank finds a missing or truncated one, whichever slices it needs.
    """
    folder = source.weights_folder()
    if folder is None:
        return None
    tensors: dict[str, StoredTensor] = {}
    for file in source.files(folder):
        tensors |= headers_in(source, folder / file)
    if source.quantisation is not None:
        _refuse_unstacked(source, tensors)
        parts = Parts(source, tensors)
        dequantised = _FINDERS[source.quantisation.method](parts)
        tensors = parts.plain() | dequantised
    _refuse_undeclared(source, tensors)
    return tensors


def _refuse_unstacked(source: Pretrained, tensors: dict[str, StoredTensor]) -> None:
    """Quantisers split Llama 4's stacked experts into linear layers, which `transformers` cannot stack again."""
    is_llama4 = source.config.get("model_type") in ("llama4", "llama4_text")
    if is_llama4 and any(".experts.0." in name for name in tensors):
        raise source.error(
            "it is a quantised Llama 4 that stores its experts one by one, which gacc cannot read. Name the "
            "unquantised model. For QLoRA, lora.quantize=nf4 quantises that."
        )


def _refuse_undeclared(source: Pretrained, tensors: dict[str, StoredTensor]) -> None:
    """Names the method. The backbones would blame the names or shapes that it gave to the weights."""
    for ending, method in _SIGNS_OF_OTHERS.items():
        for name in tensors:
            if name.endswith(ending):
                raise source.error(f"{name} shows that {quantisation.refusal(method)}")
    for ending, method in _SIGNS.items():
        for name in tensors:
            if name.endswith(ending):
                raise source.error(
                    f"{name} shows that it is quantised with {method}, and its config.json does not say so. Restore "
                    "the quantization_config that the weights were saved with."
                )
