"""A run of one parameter, with its gradient and its optimizer state."""

from dataclasses import dataclass, field

from torch import Tensor

from gacc.ops.layout import TensorSpec


@dataclass
class Piece:
    """A run of one parameter's flattened elements. Every tensor here is 1-D and of one length."""

    name: str
    offset: int
    """The index of the piece's first element in the whole, flattened parameter."""
    grad: Tensor
    master: Tensor
    """The master weights, in fp32."""
    weight: Tensor | None = None
    """The low-precision working copy, or None where the model reads `master` itself."""
    moments: dict[str, Tensor] = field(default_factory=dict)
    spec: TensorSpec | None = None
    """The whole parameter's shape and dtype. Every piece that gacc hands to an optimizer has it."""
