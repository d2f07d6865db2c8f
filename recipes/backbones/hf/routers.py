"""Reading what the routers of a `transformers` model do: the experts' loads, and the parts of the balancing loss."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.model import routing
from gacc.launcher.model.routing import Balance, Routed
from gacc.launcher.task import Mixture
from gacc.recipes.backbones.hf import experts
from gacc.recipes.hub.overrides import Overrides

_SWITCH = "output_router_logits"
_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
"""The names that configs have for the weight of the balancing loss."""


def declared_weight(config: Any) -> float | None:
    """The balancing loss's weight in a text model's config, whether or not it is on. None if it has no such key."""
    for section in config, getattr(config, "ffn_config", None):
        for name in _WEIGHTS:
            if getattr(section, name, None) is not None:
                return float(getattr(section, name))
    return None


def require_effect(overrides: Overrides, mixture: Mixture | None, state: str) -> None:
    """Refuses overrides that ask for a balancing loss which the run will not have, unless another turns it off."""
    own = [each for each in overrides if each.path[-1] in (_SWITCH, *_WEIGHTS)]
    for override in own:
        if override.value is not None and override.value < 0:
            raise override.error("a negative weight would reward uneven loads.")
    if own and all(each.value for each in own) and (mixture is None or not mixture.balancing_weight):
        raise own[0].error(f"it has no effect. The balancing loss is {state}.")


def _setting(model: Any, name: str) -> int:
    """A number that the model gives its own `load_balancing_loss_func`."""
    return int(getattr(model, name, None) or getattr(model.config.get_text_config(), name, None) or 0)


def _note_choice(module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """An attribute, since a compiled block would be compiled again for each length of a list."""
    given = (*arguments, *options.values())
    module.chosen_experts = next(x for x in given if isinstance(x, Tensor) and not x.is_floating_point())


@dataclass
class Seen:
    router_logits: Sequence[Tensor] | None = None


@contextlib.contextmanager
def taking_logits(model: Any) -> Iterator[Seen]:
    """Takes the routers' logits out of the body's output, so that the model computes no balancing loss of its own."""
    seen = Seen()

    def take(_: nn.Module, inputs: object, output: Any) -> None:
        if getattr(output, "router_logits", None) is not None:
            seen.router_logits = output.router_logits
            output.router_logits = None

    with model.base_model.register_forward_hook(take):
        yield seen


class Routers:
    """The routers of one model. Make it before a pipeline drops any module."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        stacks: list[Any] = list(experts.modules(model))
        self._top_k = _setting(model, "num_experts_per_tok")
        self._names = [name for name, module in model.named_modules() if module in stacks]
        for stack in stacks:
            stack.chosen_experts = None
            stack.register_forward_pre_hook(_note_choice, with_kwargs=True)

        weight = declared_weight(config) if getattr(config, _SWITCH, False) else None
        count = max((stack.num_experts for stack in stacks), default=0)
        if weight:
            count = _setting(model, "num_experts") or count
        self.mixture = Mixture(len(stacks), count, weight or 0.0) if count else None

    def drop_balancing(self) -> None:
        if self.mixture is not None:
            self.mixture = self.mixture._replace(balancing_weight=0.0)

    def verify(self, model: Any, call: Callable[[], Any]) -> bool:
        """Whether the balancing loss is the model's own. It is dropped if the model computes none. `call` runs that."""
        if self.mixture is None or not self.mixture.balancing_weight:
            return True
        with taking_logits(model) as seen:
            call()
        if seen.router_logits is not None and not seen.router_logits:  # A pipeline stage with no router.
            return True
        result = call()
        theirs = getattr(result, "aux_loss", None)
        if not isinstance(theirs, Tensor):
            self.drop_balancing()
            return True
        logits = result.router_logits
        if any(layer.size(-1) != self.mixture.experts for layer in logits):
            return False
        # In 16 bits `transformers` rounds the probabilities, and may then choose other experts.
        tolerance = 1e-4 if logits[0].dtype == torch.float32 else 0.1
        return torch.allclose(self.balance(logits, None).loss(), theirs.float(), rtol=tolerance)

    @contextlib.contextmanager
    def watching(self, model: nn.Module, counts: Tensor | None) -> Iterator[None]:
        """Records the routing of the forward that it encloses. `counts` says how often each token counts."""
        assert self.mixture is not None
        stacks = self._stacks_in(model)
        for stack in stacks.values():  # A block's second run has left its choice too.
            stack.chosen_experts = None
        with taking_logits(model) as seen:
            yield
        if not routing.is_recording():
            return
        loads = {}
        for layer, stack in stacks.items():
            if stack.chosen_experts is not None:
                loads[layer] = _count(stack.chosen_experts, self.mixture.experts, counts)
        logits = seen.router_logits if self.mixture.balancing_weight else None
        routing.record(Routed(loads, self.balance(logits, counts) if logits else None))

    def _stacks_in(self, model: nn.Module) -> dict[int, Any]:
        """The experts of each layer that a model has, which in a pipeline are those of one stage."""
        stacks = {}
        for layer, name in enumerate(self._names):
            with contextlib.suppress(AttributeError):
                stacks[layer] = model.get_submodule(name)
        return stacks

    def balance(self, logits: Sequence[Tensor], counts: Tensor | None) -> Balance:
        return Balance.total(self._balance_of_layer(layer, counts) for layer in logits)

    def _balance_of_layer(self, logits: Tensor, counts: Tensor | None) -> Balance:
        probabilities = logits.flatten(0, -2).softmax(-1, dtype=torch.float32)
        assignments = _count(probabilities.topk(self._top_k).indices, probabilities.size(1), counts)
        if counts is None:
            return Balance(assignments, probabilities.sum(0), assignments.new_full((), len(probabilities)))
        return Balance(assignments, (probabilities * counts.reshape(-1, 1)).sum(0), counts.sum())


def _count(chosen: Tensor, experts: int, counts: Tensor | None) -> Tensor:
    """How often each expert is among `chosen`, [tokens, k]. `bincount` would make the host wait for the device."""
    weights = (chosen < experts).long()  # A higher index stands for no expert.
    if counts is not None:
        weights *= counts.reshape(-1, 1)
    totals = torch.zeros(experts, dtype=torch.int64, device=chosen.device)
    return totals.scatter_add_(0, chosen.clamp(max=experts - 1).flatten().long(), weights.flatten())


def describe(mixture: Mixture | None, config: Any) -> dict[str, str]:
    """The summary's line on the balancing loss. `config` is the text model's."""
    if mixture is not None and mixture.balancing_weight:
        line = f"{mixture.balancing_weight:g} x that of the whole update"
        return {"balancing loss": f"{line}; each micro-batch but a rank's first runs forward twice"}
    if mixture is None and declared_weight(config) is None:
        return {}
    return {"balancing loss": why_none(config)}


def why_none(config: Any) -> str:
    """Why a language model with that text config has no balancing loss."""
    weight = declared_weight(config)
    if weight is None:
        return "none, since transformers has none for this type"
    if not getattr(config, _SWITCH, False):
        return "off; model.config.output_router_logits=true turns it on"
    return "none, since transformers computes none" if weight else "off, since its weight is 0"
