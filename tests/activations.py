"""Seeing what a forward keeps for backward, and which products run."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode

from gacc.launcher.model import tiles

SMALL_TILES = {"ELEMENTS": 64, "FEWEST_TOKENS": 2, "MOST_TILES": 3, "LONG_IF_FREE": 5, "LONG": 5}
"""With these, the tiny models' rows count as long."""


def use_small_tiles(_=None):
    """For a rank's own process."""
    vars(tiles).update(SMALL_TILES)


class Products(TorchDispatchMode):
    """Counts the matrix products and the attention that really run, by the op's name and its operands' shapes."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name.rstrip("_").endswith("mm") or "attention" in name:
            self.calls[name, *(tuple(x.shape) for x in args if hasattr(x, "shape"))] += 1
        return func(*args, **(kwargs or {}))
