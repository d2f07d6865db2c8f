"""Tasks with stacked experts in the form of `transformers`. Ranks import this file, which is quick without that."""

import torch
from torch import nn

from gacc.launcher.model import experts
from tests.toys import WIDTH, Awkward, AwkwardModel

EXPERTS, INNER = 4, 5


def _default_apply_gate(self, gate_up):
    gate, up = gate_up.chunk(2, -1)
    return self.act_fn(gate) * up


class Experts(nn.Module):
    """Transposed and with biases, as gpt-oss's. Its own `forward` gives each assignment a copy of its expert."""

    _apply_gate = _default_apply_gate

    def __init__(self):
        super().__init__()
        self.has_gate = self.has_bias = self.is_transposed = True
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * INNER) / 3)
        self.gate_up_proj_bias = nn.Parameter(torch.randn(EXPERTS, 2 * INNER) / 3)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, INNER, WIDTH) / 3)
        self.down_proj_bias = nn.Parameter(torch.randn(EXPERTS, WIDTH) / 3)
        self.act_fn = nn.SiLU()

    def forward(self, x, choices, weights):
        gate_up = torch.einsum("ti,tkio->tko", x, self.gate_up_proj[choices]) + self.gate_up_proj_bias[choices]
        outputs = torch.einsum("tki,tkio->tko", self._apply_gate(gate_up), self.down_proj[choices])
        return ((outputs + self.down_proj_bias[choices]) * weights[..., None]).sum(1)


class GroupedExperts(Experts):
    forward = experts.run


class Mixture(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = kind()

    def forward(self, x):
        tokens = self.mix(x).flatten(0, 1)
        weights, choices = self.gate(tokens).softmax(-1).topk(2)
        return x + self.experts(tokens, choices, weights).view_as(x)


class Routed(Awkward):
    kind = Experts

    def model(self):
        model = AwkwardModel()
        model.blocks[1] = Mixture(self.kind)
        return model


class Grouped(Routed):
    kind = GroupedExperts
