"""The state of a `torch.optim` class in a checkpoint. Each tensor's owner writes it whole, and its next one reads it.

Under the class's name, such as `RMSprop/NAME`, lies the tensor's `state_dict()` with meta tensors. Their values are
under `RMSprop.KEY/NAME`.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.checkpoint import objects
from gacc.launcher.checkpoint.manifest import Entry
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import InputError
from gacc.launcher.model.token_rows import is_rows
from gacc.ops.shard import Shard
from gacc.ops.torch_optimizer import TorchOptimizer
from gacc.ops.torch_private import tree_leaves, tree_map_only, tree_map_with_path


def _kind(optimizer: TorchOptimizer, path: str) -> str:
    """`RMSprop.square_avg` for the path `['state'][0]['square_avg']`."""
    key = path.removeprefix("['state'][0]").replace("['", ".").replace("']", "")
    return optimizer.kind.__name__ + key


def values(optimizer: TorchOptimizer) -> Iterator[tuple[Entry, Tensor]]:
    for name in optimizer.instances:
        state = optimizer.state_of(name)
        outline = objects.to_bytes(tree_map_only(Tensor, partial(torch.empty_like, device="meta"), state))
        yield Entry(optimizer.kind.__name__, name, 0, len(outline)), outline
        paths = tree_leaves(tree_map_with_path(lambda path, _: path, state))
        for path, leaf in zip(paths, tree_leaves(state), strict=True):
            if isinstance(leaf, Tensor):
                yield Entry(_kind(optimizer, path), name, 0, leaf.numel()), leaf.detach().reshape(-1)


def load(optimizer: TorchOptimizer, shard: Shard, reader: Reader, world: World) -> None:
    """Reads the state of the tensors that this rank owns. One that has had no update has none."""

    def read(name: str, path: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu")
            reader.fill(name, 0, leaf.view(-1), _kind(optimizer, path))
        return leaf

    assert shard.whole is not None
    lacking: set[str] = set()
    for tensor in shard.whole.owned():
        if is_rows(tensor.name) and reader.shape(tensor.name) != tensor.shape:
            continue  # A new run has more token rows than it inherits, and their state starts anew.
        stored = reader.stored_bytes(tensor.name, optimizer.kind.__name__)
        if len(stored):
            state = tree_map_with_path(partial(read, tensor.name), objects.from_bytes(stored))
            lacking |= optimizer.trial_state(len(tensor.shape)).keys() - state["state"].get(0, {}).keys()
            optimizer.restore(tensor, state, shard)
    lacking = set().union(*world.gather(lacking))
    if lacking:
        raise InputError(
            f"With these arguments {optimizer.kind.__name__} keeps {', '.join(sorted(lacking))}, which {reader.folder} "
            "lacks. Change them back, or take only the weights, with checkpoint.init_from."
        )
