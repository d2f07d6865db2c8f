"""Reading a `transformers` model's `base_model_tp_plan`: which layers tensor parallelism splits, and how."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from gacc.launcher.model import linear_layers, lora, quantised
from gacc.launcher.parallel.tensor.linears import Side
from gacc.ops.torch_private import own_parameters

_SIDES: dict[str, Side] = {
    "colwise": "outputs",
    "unit_colwise": "outputs",
    "colwise_gather_output": "outputs",
    "rowwise": "inputs",
    "rowwise_split_input": "inputs",
}
"""What each style splits. A tensor with any other style stays whole."""
_IN_REGIONS = ("colwise", "unit_colwise", "rowwise")
"""The styles of layers that pass each other their own share of the features."""


@dataclass
class Planned:
    """A module whose children the plan splits."""

    module: nn.Module
    layers: dict[str, tuple[nn.Linear, Side]] = field(default_factory=dict)
    vectors: list[str] = field(default_factory=list)
    """Its own parameters with an entry for each head, such as attention's sinks."""
    styles: set[str] = field(default_factory=set)

    def on(self, side: Side) -> list[nn.Linear]:
        return [layer for layer, own in self.layers.values() if own == side]

    @property
    def is_region(self) -> bool:
        return self.styles.issubset(_IN_REGIONS) and bool(self.on("outputs")) and len(self.on("inputs")) == 1

    def widths(self) -> Iterator[tuple[str, int]]:
        """What the ranks share, with its count. In attention that is whole heads."""
        head_dim = getattr(self.module, "head_dim", None)
        for name, (layer, side) in self.layers.items():
            width = layer.out_features if side == "outputs" else layer.in_features
            if self.is_region and name == "k_proj" and isinstance(head_dim, int):
                yield "key-value heads", width // head_dim
            else:
                yield f"{side} of {name}", width


def read(model: Any) -> list[Planned]:
    """The modules that the plan names layers of. Empty if there is no plan."""
    plan = getattr(model.config.get_text_config(), "base_model_tp_plan", None) or {}
    names = {module: name for name, module in model.named_modules()}
    body = model.get_submodule(names.get(model.get_input_embeddings(), "").rpartition(".")[0])
    found = []
    for path, module in body.named_modules():
        planned = Planned(module)
        for pattern, style in plan.items():
            parent, _, name = pattern.rpartition(".")
            if style in _SIDES and parent.count(".") == path.count(".") and fnmatchcase(path, parent):
                _add(planned, name, style)
        if planned.layers:
            found.append(planned)
    return found


def _add(planned: Planned, name: str, style: str) -> None:
    child = dict(planned.module.named_children()).get(name)
    if isinstance(child, nn.Linear) and is_plain(child):
        planned.layers[name] = child, _SIDES[style]
        planned.styles.add(style)
    elif child is not None:
        planned.styles.add("unknown")
    elif own_parameters(planned.module).get(name) is not None:
        planned.vectors.append(name)


def is_plain(layer: nn.Linear) -> bool:
    """Whether a layer computes only its product and its bias, with any adapter."""
    if isinstance(layer, lora.Adapted):
        return not lora.has_own_forward(layer)
    return linear_layers.is_plain(type(layer)) or quantised.is_plain_linear(layer)
