"""A user's own optimizer on whole tensors. gacc has no formula for it, so it is compared with itself."""

from collections.abc import Mapping

import torch

from gacc.launcher.check.reference import Tensors
from gacc.ops import backends
from gacc.ops.layout import TensorSpec
from gacc.ops.optimizers import Optimizer, make_shard
from gacc.ops.shard import Piece, Rule, Update


class Unsharded:
    def __init__(
        self, optimizer: Optimizer, rules: Mapping[str, Rule], weights: Tensors, specs: Mapping[str, TensorSpec]
    ) -> None:
        pieces = []
        for name, weight in weights.items():
            low = None if specs[name].dtype == torch.float32 else weight.to(specs[name].dtype)
            if len(weight):
                pieces.append(Piece(name, 0, torch.zeros_like(weight), weight.clone(), low, spec=specs[name]))
        self._optimizer = optimizer
        tensors = list(specs.values())
        self._shard = make_shard(optimizer, pieces, tensors, rules, backends.load("torch"), torch.device("cpu"))

    def changes(self, weights: Tensors, gradients: Tensors, update: Update) -> Tensors:
        for piece in self._shard.pieces:
            piece.master.copy_(weights[piece.name])
            piece.grad.copy_(gradients[piece.name])
        self._shard.write_weights()
        self._optimizer.step(self._shard, update)
        return {piece.name: piece.master - weights[piece.name] for piece in self._shard.pieces}
