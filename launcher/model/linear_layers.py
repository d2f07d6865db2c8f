"""Telling the kinds of linear layer apart."""

from torch import nn

from gacc.ops.torch_private import own_parameters


def is_transposed(layer: nn.Module) -> bool:
    """Whether a layer is the `Conv1D` of GPT-2 in `transformers`: a linear layer, stored as [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def is_linear(module: nn.Module) -> bool:
    """Whether a module is a linear layer with a weight of its own, which a parametrised one lacks."""
    has_the_class = isinstance(module, nn.Linear) or is_transposed(module)
    return has_the_class and own_parameters(module).get("weight") is not None


def is_plain(kind: type[nn.Module]) -> bool:
    """Whether a class of linear layer computes only the product and the bias, as `nn.Linear` and `Conv1D` do."""
    return kind.forward is nn.Linear.forward or not issubclass(kind, nn.Linear)
