"""Which part of each split parameter a rank's model holds, and reading that part from the whole tensor."""

from collections.abc import Mapping

from torch import Tensor, nn

from gacc.launcher.model.first_weights import BLOCK, WeightSource, in_chunks
from gacc.ops.placement import Placement, Runs

_ATTRIBUTE = "placements"
"""Where a module has the `Placement` of each of its split tensors, by name."""
_CHUNK = 8 * BLOCK
"""About how many elements of a whole tensor are read at once."""


def note(module: nn.Module, name: str, placement: Placement) -> None:
    vars(module).setdefault(_ATTRIBUTE, {})[name] = placement


def own(module: nn.Module) -> Mapping[str, Placement]:
    """Those of the module's own tensors."""
    found: Mapping[str, Placement] = vars(module).get(_ATTRIBUTE, {})
    return found


def of(model: nn.Module) -> dict[str, Placement]:
    """Those of a model, under every name of each tensor. A quantised weight has its own, beside its codes'."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, placement in own(module).items():
            found[f"{path}.{name}".lstrip(".")] = placement
    return found


class Parts:
    """A `WeightSource` in the indices of this rank's parts, from one in the indices of whole tensors."""

    def __init__(self, source: WeightSource, placements: Mapping[str, Placement]) -> None:
        self._source = source
        self._placements = placements

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        placement = self._placements.get(name)
        if placement is None:
            self._source.fill(name, offset, out)
        elif placement.run_count == 1:
            self._source.fill(name, placement.runs.start + offset, out)
        else:
            self._fill_runs(name, placement.runs, offset, out)

    @in_chunks()
    def _fill_runs(self, name: str, runs: Runs, offset: int, out: Tensor) -> None:
        """Reads the gaps too, since one long read is quicker than one for each run."""
        step = max(_CHUNK // runs.stride, 1) * runs.length
        for start in range(0, len(out), step):
            local = out[start : start + step]
            first = runs.whole_index(offset + start)
            whole = out.new_zeros(runs.whole_index(offset + start + len(local) - 1) + 1 - first)
            pairs = list(runs.pairs(local, offset + start, whole, first))
            for in_part, in_whole in pairs:  # A source that lacks the tensor must leave `out` as it is.
                in_whole.copy_(in_part)
            self._source.fill(name, first, whole)
            for in_part, in_whole in pairs:
                in_part.copy_(in_whole)
