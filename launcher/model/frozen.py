"""The base model of a LoRA run: its frozen parameters, which no checkpoint holds."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from gacc.launcher.distributed.world import World
from gacc.launcher.model.first_weights import BLOCK, WeightSource
from gacc.launcher.model.meta import replace_data
from gacc.launcher.model.parameters import DTYPES, working_dtypes

_THREADS = 8


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: p
        for name, p in model.named_parameters()
        if not p.requires_grad and p.dtype in DTYPES.values() and p.layout == torch.strided and p.is_contiguous()
    }


def hold_in(model: nn.Module, dtype: torch.dtype) -> None:
    """Gives the frozen parameters the dtypes that they would train in, so that no forward has to cast them."""
    parameters = parameters_of(model)
    for name, working in working_dtypes(model, parameters, dtype).items():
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
    total, step = hashlib.sha256(), _THREADS * BLOCK
    with ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, numel, step):
            values = torch.empty(min(step, numel - first), device="cpu") if out is None else out[first : first + step]
            source.fill(name, first, values)
            total.update(b"".join(pool.map(lambda x: hashlib.sha256(x.numpy().data).digest(), values.split(BLOCK))))
    return total.hexdigest()[:16]


def digests(parameters: Mapping[str, Tensor], source: WeightSource, world: World) -> dict[str, str]:
    """Each parameter's digest. The ranks share the reading, but of a built one only the first rank's values count."""
    own = {
        name: digest(source, name, p.numel())
        for index, (name, p) in enumerate(parameters.items())
        if world.rank == (index % world.size if p.is_meta else 0)
    }
    found = {name: value for part in world.gather(own) for name, value in part.items()}
    return {name: found[name] for name in parameters}
