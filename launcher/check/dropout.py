"""Switching off whatever part of a model's dropout no second process could repeat. The rest stays on."""

import random
import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from gacc.launcher.check import contract
from gacc.launcher.check.reference import Draws, Reference
from gacc.launcher.model import blocks, dropout
from gacc.launcher.training.guards.dropout import listed
from gacc.ops.torch_private import DropoutBase

_LAYER_RATES = re.compile(r"layerdrop|drop_(path|prob|rate)")


class Choice(NamedTuple):
    drops_layers: bool = True
    """Whether layerdrop and drop-path stay on."""
    why_off: str | None = None
    """Why all dropout is off, if it is."""


def _zero(model: nn.Module, pattern: re.Pattern[str]) -> bool:
    """Sets to 0 each rate whose attribute's name matches. Returns whether there was any."""
    found = False
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if _is_rate(value) and pattern.search(name):
                setattr(module, name, 0.0)
                found = True
    return found


def _is_rate(value: object) -> bool:
    return type(value) is float and 0 < value < 1


def switch_off(model: nn.Module) -> None:
    _zero(model, _LAYER_RATES)
    _zero(model, dropout.RATE)
    for module in model.modules():
        if isinstance(module, DropoutBase):
            module.p = 0.0


class _Off(TorchFunctionMode):
    """Switches off a rate that is written into a call of `F.dropout`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.dropout:
            return func(*args, **(kwargs or {}))
        if dropout.current is not None:
            dropout.current.follow_checkpoints()
        return args[0]


def _generators(device: torch.device) -> object:
    """The state of Python's and torch's generators, in a form that can be compared."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return random.getstate(), [state.numpy().tobytes() for state in states]


def _choose(reference: Reference, draws: Draws, device: torch.device) -> Choice:
    """Finds which dropout can stay on. It tries two batch sizes, since another dimension may equal one by chance."""
    before = _generators(device)
    with blocks.undisturbed(reference.model):
        reference.forward(draws[:2])
        drops_layers = True
        if _generators(device) != before:  # Something drew unkeyed numbers, so layerdrop and drop-path go first.
            drops_layers = not _zero(reference.model, _LAYER_RATES)
        once = reference.loss(draws).item()
        twice = reference.loss(draws).item()
    if reference.sites is not None and reference.sites.unkeyed:
        return Choice(False, f"that in {listed(list(reference.sites.unkeyed))} cannot be keyed by the sample")
    if abs(once - twice) > 1e-6 * abs(once):
        return Choice(False, "the loss is random with it on")
    return Choice(drops_layers)


def examine(reference: Reference, draws: Draws, device: torch.device) -> tuple[Choice, contract.Finding]:
    """Checks the task's contract with as much dropout on as can be repeated. The reference keeps that choice."""
    weights = reference.weights()

    def examine_under(choice: Choice) -> contract.Finding:
        reference.load(weights)  # An earlier forward may have changed them, which the contract reports.
        reference.begin(draws)
        reference.sites = apply(choice, reference.model, reference.sites, device)
        return contract.examine(reference, draws)

    reference.begin(draws)
    choice = _choose(reference, draws, device)
    finding = examine_under(choice)
    if finding.sound or choice.why_off is not None:
        return choice, finding
    off = Choice(False, "a sample's masks depend on the others in its batch (docs/dropout.md)")
    finding_without = examine_under(off)
    if finding_without.sound:
        return off, finding_without
    return choice, finding


def apply(choice: Choice, model: nn.Module, sites: dropout.Sites | None, device: torch.device) -> dropout.Sites | None:
    """Changes one side's model as chosen, and returns the sites that it is to run under."""
    if not choice.drops_layers:
        _zero(model, _LAYER_RATES)
    if choice.why_off is not None:
        switch_off(model)
        return dropout.Sites(model, [model], device, fused_attention=True, watch=_Off)
    if sites is not None:
        sites.fused_attention = False
    return sites


def describe(choice: Choice, model: nn.Module, fused_attention: bool) -> dict[str, str]:
    if choice.why_off is not None:
        return {"dropout": f"off, since {choice.why_off}. The run changes with the layout"}
    parts = []
    if dropout.has_rates(model):
        parts.append("on, keyed by the sample")
        if fused_attention:
            parts.append("in attention as under deterministic=true")
    if not choice.drops_layers:
        parts.append("layerdrop and drop-path are off, since they change with the layout")
    return {"dropout": "; ".join(parts)} if parts else {}
