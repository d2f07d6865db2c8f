"""Linear layers of one input as one product, for a model that only writes text. A token then takes fewer launches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Joined:
    weight: Tensor
    """[outputs, inputs], stored input by input, which a product with a single token reads faster."""
    bias: Tensor | None
    widths: list[int]

    @classmethod
    def of(cls, *layers: nn.Linear) -> Self | None:
        """The layers' weights become views of the joined one. None if a layer is quantised or has an adapter."""
        if any(type(layer) is not nn.Linear for layer in layers):
            return None
        widths = [layer.out_features for layer in layers]
        weight = torch.cat([layer.weight.t() for layer in layers], 1).t()
        for layer, part in zip(layers, weight.split(widths), strict=True):
            layer.weight.data = part
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        return cls(weight, bias, widths)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return F.linear(x, self.weight, self.bias).split_with_sizes(self.widths, -1)
