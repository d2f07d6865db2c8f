"""Whether a graph shows every parameter that its backward reaches. If not, no bucket is reduced during backward."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gacc.launcher.engine.backward import leaves
from gacc.launcher.engine.markers import Markers
from gacc.ops import dropout, fused


class Again(torch.autograd.Function):
    """Reentrant checkpointing, under a name that does not say so."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        return layer(x)


@pytest.mark.parametrize(
    ("call", "hides"),
    [
        (lambda layer, x: layer(x), False),
        (lambda layer, x: checkpoint(layer, x, use_reentrant=False), False),
        (lambda layer, x: checkpoint(layer, x, use_reentrant=True), True),
        (Again.apply, True),
        (lambda layer, x: torch.compile(layer, backend="aot_eager")(x), False),
    ],
    ids=["plain", "checkpoint", "reentrant", "home-made", "compiled"],
)
def test_a_function_that_keeps_code_may_hide_parameters(call, hides):
    layer = nn.Linear(2, 2)
    found, may_be_more = leaves(call(layer, torch.ones(2, requires_grad=True)))
    assert (id(layer.weight) not in found, may_be_more) == (hides, hides)


def test_no_function_of_gaccs_own_does():
    x = torch.ones(1, 2, 1, 4, requires_grad=True)
    mask = dropout.Mask(dropout.keys(torch.arange(2).view(1, 2, 1)), dropout.keys(torch.tensor(0), 4), 0.5)
    markers = Markers(x.device)
    markers.add(print)
    with fused.using("reference"):
        hidden = fused.swiglu(*fused.add_rms_norm(fused.dropout(x, mask), x, nn.RMSNorm(4)))
        hidden, _ = fused.rotary(*fused.add_norm(hidden, x, nn.LayerNorm(4)), *torch.ones(2, 2, 2))
        hidden = fused.adapted_linear(hidden, torch.eye(4), None, nn.Linear(4, 1), nn.Linear(1, 4), 1.0, mask)
        loss = fused.linear_cross_entropy(hidden, nn.Linear(4, 3), torch.tensor([0, 1]))
    found, may_be_more = leaves(markers.join(loss))
    assert id(x) in found and not may_be_more
