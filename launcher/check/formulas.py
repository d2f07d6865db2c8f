"""AdamW, LAMB, Muon and SGD on whole tensors, written out in float64. None of the engine's code runs here."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from gacc.launcher.config import schema
from gacc.ops.layout import TensorSpec

KNOWN = {node().target for node in (schema.AdamW, schema.Lamb, schema.Muon, schema.Sgd)}


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, f"*{pattern}*")


def _newton_schulz(matrix: Tensor, steps: int) -> Tensor:
    if len(matrix) > matrix.size(1):
        return _newton_schulz(matrix.T, steps).T
    x: Tensor = matrix / max(float(matrix.double().norm()), 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Formulas:
    def __init__(self, options: schema.Optimizer, specs: Mapping[str, TensorSpec]) -> None:
        assert isinstance(options, schema.AdamW | schema.Sgd)
        self._options = options
        self._specs = specs
        self._moments: dict[tuple[str, int], Tensor] = {}
        self.noise: dict[str, float] = {}
        """How far a matrix's last change moves when Muon iterates in `ns_dtype`, and not in float64."""

    def _average(self, name: str, order: int, keep: float, new: Tensor) -> Tensor:
        """Updates a tensor's first or second moment, which is stored in fp32 as the engine's is."""
        moment = new + keep * self._moments.get((name, order), torch.zeros(())).double()
        self._moments[name, order] = moment.float()
        return moment

    def change(self, name: str, weight: Tensor, gradient: Tensor, lr: float, step: int) -> Tensor:
        """What update number `step`, from 1, adds to a weight. The gradient is already clipped."""
        options = self._options
        p = weight.double()
        g = gradient.double()
        decay = self._decay(name)
        lr *= self._specs[name].lr_scale
        lr *= self._multiplier(name)
        if isinstance(options, schema.Sgd):
            return -lr * self._average(name, 1, options.momentum, g + decay * p)
        if isinstance(options, schema.Muon) and self._is_for_muon(name, options):
            return -lr * (self._orthogonal(name, options, g, lr) + decay * p)

        beta1, beta2 = options.betas
        m = self._average(name, 1, beta1, (1 - beta1) * g) / (1 - beta1**step)
        v = self._average(name, 2, beta2, (1 - beta2) * g * g) / (1 - beta2**step)
        direction: Tensor = m / (v.sqrt() + options.eps) + decay * p
        if isinstance(options, schema.Lamb) and (options.always_adapt or decay):
            weights = p if options.master_param_norm else weight.to(self._specs[name].dtype).double()
            weight_norm = float(weights.norm())
            direction_norm = float(direction.norm())
            if weight_norm > 0 and direction_norm > 0:
                lr *= weight_norm / direction_norm
        return -lr * direction

    def _decay(self, name: str) -> float:
        if len(self._specs[name].shape) < 2 or name.endswith(".lora_rows"):
            return 0.0
        if any(_matches(name, pattern) for pattern in self._options.no_decay):
            return 0.0
        return self._options.weight_decay

    def _multiplier(self, name: str) -> float:
        for pattern, factor in self._options.lr_multipliers.items():
            if _matches(name, pattern):
                return factor
        return 1.0

    def _is_for_muon(self, name: str, options: schema.Muon) -> bool:
        spec = self._specs[name]
        is_matrix = len(spec.shape[1:] if spec.stacked else spec.shape) == 2
        return spec.in_block and is_matrix and not any(_matches(name, each) for each in options.adamw)

    def _orthogonal(self, name: str, options: schema.Muon, g: Tensor, lr: float) -> Tensor:
        spec = self._specs[name]
        keep = options.momentum
        momentum = self._average(name, 1, keep, (1 - keep) * g)
        matrices = ((1 - keep) * g + keep * momentum).view(-1, *spec.shape[-2:])  # Nesterov's form.
        dtype = torch.bfloat16 if options.ns_dtype == "bf16" else torch.float32
        exact = torch.stack([_newton_schulz(matrix, options.ns_steps) for matrix in matrices])
        rounded = torch.stack([_newton_schulz(matrix.to(dtype), options.ns_steps) for matrix in matrices])
        size = 0.2 * math.sqrt(max(spec.shape[-2:]))
        self.noise[name] = lr * size * float((rounded - exact).norm())
        return size * exact.flatten()
