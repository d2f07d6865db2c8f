"""AdamW, LAMB and SGD on whole tensors, written out in float64. None of the engine's code runs here."""

from fnmatch import fnmatchcase

import torch
from torch import Tensor

from gacc.launcher.config import schema

KNOWN = {node().target for node in (schema.AdamW, schema.Lamb, schema.Sgd)}


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, f"*{pattern}*")


class Formulas:
    def __init__(self, options: schema.Optimizer, dimensions: dict[str, int], working: dict[str, torch.dtype]) -> None:
        assert isinstance(options, schema.AdamW | schema.Sgd)
        self._options, self._dimensions, self._working = options, dimensions, working
        self._moments: dict[tuple[str, int], Tensor] = {}

    def _average(self, name: str, order: int, keep: float, new: Tensor) -> Tensor:
        moment = new + keep * self._moments.get((name, order), torch.zeros(())).double()
        self._moments[name, order] = moment.float()
        return moment

    def change(self, name: str, weight: Tensor, gradient: Tensor, lr: float, step: int) -> Tensor:
        """What update number `step`, from 1, adds to a weight. The gradient is already clipped."""
        options, p, g = self._options, weight.double(), gradient.double()
        exempt = self._dimensions[name] < 2 or any(_matches(name, pattern) for pattern in options.no_decay)
        decay = 0.0 if exempt else options.weight_decay
        lr *= next((factor for pattern, factor in options.lr_multipliers.items() if _matches(name, pattern)), 1.0)
        if isinstance(options, schema.Sgd):
            return -lr * self._average(name, 1, options.momentum, g + decay * p)

        beta1, beta2 = options.betas
        m = self._average(name, 1, beta1, (1 - beta1) * g) / (1 - beta1**step)
        v = self._average(name, 2, beta2, (1 - beta2) * g * g) / (1 - beta2**step)
        direction: Tensor = m / (v.sqrt() + options.eps) + decay * p
        if isinstance(options, schema.Lamb) and (options.always_adapt or decay):
            size = float((p if options.master_param_norm else weight.to(self._working[name]).double()).norm())
            reach = float(direction.norm())
            lr *= size / reach if size > 0 and reach > 0 else 1.0
        return -lr * direction
