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
    """The index of the piece's first element in the whole, flattened parameter."""
    grad: Tensor
    master: Tensor
    """The master weights, in fp32."""
    weight: Tensor | None = None
    """The working copy, in low precision or on another device, or None where the model reads `master` itself."""
    moments: dict[str, Tensor] = field(default_factory=dict)
    spec: TensorSpec | None = None
    """The whole parameter's shape and dtype. Every piece that gacc hands to an optimizer has it."""

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes of the gradient and of the weights that the model reads."""
        weight_dtype = torch.float32 if self.weight is None else self.weight.dtype
        return self.grad.dtype, weight_dtype
