"""A slice of one parameter, with its gradient and its optimizer state."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from gacc.ops.layout import TensorSpec


@dataclass
class Piece:
    """A slice of one parameter's flattened elements. Every tensor here is 1-D and of one length."""

    name: str
    offset: int
    """The index of the piece's first element in the whole, flattened parameter.

    The others follow it, unless `spec.placement` cuts the parameter by columns. They then lie in that one's `runs`.
    """
    grad: Tensor
    master: Tensor
    """The master weights, in fp32."""
    weight: Tensor | None = None
    """The working copy, in low precision or on another device, or None where the model reads `master` itself."""
    moments: dict[str, Tensor] = field(default_factory=dict)
    spec: TensorSpec | None = None
    """The whole parameter's shape and dtype. Every piece that gacc hands to an optimizer has it."""

    @property
    def local_offset(self) -> int:
        """The index of the first element in this rank's part of the parameter."""
        return self.offset if self.spec is None else self.spec.local_index(self.offset)

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes of the gradient and of the weights that the model reads."""
        weight_dtype = torch.float32 if self.weight is None else self.weight.dtype
        return self.grad.dtype, weight_dtype
