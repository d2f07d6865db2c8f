"""The base model of a LoRA run: its frozen parameters, which no checkpoint holds."""

import hashlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from gacc.launcher.distributed.world import World
from gacc.launcher.model import lora, quantised
from gacc.launcher.model.first_weights import BLOCK, WeightSource, in_chunks
from gacc.launcher.model.meta import replace_data
from gacc.launcher.model.parameters import DTYPES, working_dtypes

_THREADS = 8


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """The frozen parameters that make up the base. Others, such as sparse or integer ones, are left as they are.

    Once a weight is quantised, its codes and scales take its place.
    """
    parts = quantised.part_names(quantised.forms(model))
    return {name: p for name, p in model.named_parameters() if name in parts or _is_plain_and_frozen(p)}


def _is_plain_and_frozen(parameter: nn.Parameter) -> bool:
    if parameter.requires_grad or parameter.dtype not in DTYPES.values():
        return False
    return parameter.layout == torch.strided and parameter.is_contiguous()


def hold_in(model: nn.Module, dtype: torch.dtype, to_quantise: Collection[str] = ()) -> None:
    """Gives the frozen parameters the dtypes that they would train in, so that no forward has to cast them.

    Those in `to_quantise` are quantised instead, from their unrounded values, so the precision changes no code.
    """
    dtypes = working_dtypes(model, parameters_of(model), dtype)
    quantised.convert(model, {name: dtypes.pop(name) for name in to_quantise})
    for layer in lora.adapted_layers(model).values():
        if lora.has_own_forward(layer) and quantised.weight_of(layer) is not None:  # It reads the merged weight.
            quantised.keep_no_weight(layer)
    parameters = parameters_of(model)
    for name, working in dtypes.items():
        replace_data(parameters[name], parameters[name].data.to(working))


class BuiltWeights:
    """The values that a task's model starts with, whether it built them or left them to `first`."""

    def __init__(self, model: nn.Module, first: WeightSource) -> None:
        self._built = {name: p.detach() for name, p in model.named_parameters() if not p.is_meta}
        self._first = first

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        if name in self._built:
            out.copy_(self._built[name].reshape(-1)[offset : offset + len(out)])
        else:
            self._first.fill(name, offset, out)


def digest(source: WeightSource, name: str, numel: int, out: Tensor | None = None) -> str:
    """A SHA-256 of a tensor's values in fp32, so no layout or precision changes it. `out` gets those values."""
    total = hashlib.sha256()
    step = _THREADS * BLOCK
    buffer = torch.empty(min(step, numel) if out is None else 0, device="cpu")
    with ThreadPoolExecutor(_THREADS) as pool, in_chunks():
        for first in range(0, numel, step):
            values = buffer[: numel - first] if out is None else out[first : first + step]
            source.fill(name, first, values)
            for block_digest in pool.map(_digest_of_block, values.split(BLOCK)):
                total.update(block_digest)
    return total.hexdigest()[:16]


def _digest_of_block(values: Tensor) -> bytes:
    return hashlib.sha256(values.numpy().data).digest()


def digests(parameters: Mapping[str, Tensor], source: WeightSource, world: World) -> dict[str, str]:
    """Each parameter's digest. The ranks share the reading, but of a built one only the first rank's values count."""
    own = {}
    for index, (name, parameter) in enumerate(parameters.items()):
        reader = index % world.size if parameter.is_meta else 0
        if world.rank == reader:
            own[name] = digest(source, name, parameter.numel())
    found: dict[str, str] = {}
    for of_rank in world.gather(own):
        found |= of_rank
    return {name: found[name] for name in parameters}
