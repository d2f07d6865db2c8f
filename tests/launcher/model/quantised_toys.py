"""Tasks for the tests of QLoRA. Ranks import this file, which is quick without `peft`."""

from collections import OrderedDict

import torch
from torch import nn

from gacc.launcher.model import quantised, quantised_choice
from gacc.ops import nf4
from tests import ranks
from tests.toys import WIDTH, Awkward, AwkwardModel, Deferring


class Mixture(nn.Module):
    """Stacked experts that are read one at a time, a router, attention that reads its weights, and a tied layer."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 1, batch_first=True)
        self.choose = nn.Linear(WIDTH, 3, bias=False)
        self.stack = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 3)
        self.stack_bias = nn.Parameter(torch.randn(3, WIDTH))
        self.once, self.again = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.again.weight = self.once.weight

    def forward(self, x):
        x = x + self.attention(x, x, x)[0]
        shares = self.choose(x).softmax(-1)
        x = x + sum(shares[..., [e]] * (x @ self.stack[e] + self.stack_bias[e]).tanh() for e in range(3))
        return self.again(self.once(x).tanh())


class Mixed(Awkward):
    def model(self):
        model = AwkwardModel()
        model.blocks[2] = Mixture()
        return model


class DeferredMixed(Deferring, Mixed):
    pass


class Writing(Awkward):
    def loss(self, model, batch):
        with torch.no_grad():
            model.blocks[0].down.weight.mul_(0.5)
        return super().loss(model, batch)


def dequantised_weights(job):
    state = job.root.model.state_dict(keep_vars=True)
    found = {}
    for name, form in quantised.forms(job.root.model).items():
        codes, scales = (ranks.gathered(job, state[name + part]) for part in (quantised.CODES, quantised.SCALES))
        found[name] = nf4.Weight(codes, scales, form.shape, torch.float32).values(nf4.dequantise)
    return found, {name: ranks.is_sharded(tensor) for name, tensor in state.items()}


class OwnLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(3 * WIDTH, WIDTH) / 3)

    def forward(self, x, matrix):
        return (x @ matrix).tanh()


class Experts(nn.Module):
    """It reads the weights of its child, as DBRX does."""

    def __init__(self):
        super().__init__()
        self.holder = Holder()

    def forward(self, x):
        return sum(self.holder(x, self.holder.rows.view(3, WIDTH, WIDTH)[e]) for e in range(3))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 3 for _ in range(2))

    def forward(self, x):
        return sum((x @ matrix).tanh() for matrix in self.experts)


class Reading(Mixed):
    """Its last block has each kind of module that computes with a weight which is not simply its own."""

    def model(self):
        model = super().model()
        more = {"own": OwnLinear(WIDTH, WIDTH), "experts": Experts(), "listed": Listed(), "mixture": model.blocks[2]}
        model.blocks[2] = nn.Sequential(OrderedDict(more))
        return model


class RoundedReading(Reading):
    def model(self):
        model = super().model().requires_grad_(False)
        for name in quantised_choice.choose(model, list(model.blocks)):
            nf4.round_(model.get_parameter(name))
        return model
