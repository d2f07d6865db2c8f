"""Each share's passes in turn, in one process, against torch's cross-entropy on all the logits."""

import pytest
import torch
import torch.nn.functional as F

from gacc.ops import cross_entropy
from gacc.ops.cross_entropy import Passes, Scaling
from gacc.ops.kernels import cross_entropy as kernels
from gacc.ops.split_vocabulary import Share
from tests.ops.scratch import DEVICE


def on_each_share(run, logits, widest):
    """The results of `run(share, its logits)`. A first round collects what each would send."""
    sent = []

    def results(stack):
        starts = range(0, logits.size(1), widest)
        return [run(Share(at, widest, logits.size(1), stack), logits[:, at : at + widest].clone()) for at in starts]

    results(lambda own: sent.append(own) or own[None])
    return results(lambda _: torch.stack(sent))


@pytest.mark.parametrize("scaling", [Scaling(), Scaling(0.5, 2.0)], ids=str)
@pytest.mark.parametrize("own", [cross_entropy.REFERENCE, Passes(kernels.score, kernels.differentiate)])
def test_the_shares_give_the_loss_and_the_gradient_of_the_whole_vocabulary(own, scaling):
    logits = 3 * torch.randn(6, 47, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    labels = torch.tensor([0, 15, 16, -100, 46, 32], device=DEVICE)

    def run(share, part):
        passes = share.passes(own)
        log_sums, losses = passes.score(part, labels, scaling)
        passes.differentiate(part, labels, log_sums, part.new_full((), 2.0), scaling)
        return losses, part

    losses, gradients = zip(*on_each_share(run, logits, 16), strict=True)
    wanted = F.cross_entropy(scaling.apply(logits.requires_grad_()), labels, reduction="none")
    for each in losses:
        torch.testing.assert_close(each, wanted)
    torch.testing.assert_close(torch.cat(gradients, 1), torch.autograd.grad(2 * wanted.sum(), logits)[0])


def test_the_argmax_is_the_first_of_the_largest():
    logits = torch.tensor([[0.0, 1, 5, 5, 5], [2, 0, 0, 0, 3], [1, 1, 1, 1, 1]], device=DEVICE)
    assert [each.tolist() for each in on_each_share(Share.argmax, logits, 2)] == [[2, 4, 0]] * 3


def test_a_label_past_the_vocabulary_gives_no_finite_loss():
    def run(share, part):
        return share.passes(cross_entropy.REFERENCE).score(part, torch.tensor([7, 8]), Scaling())[1]

    assert [losses.isnan().tolist() for losses in on_each_share(run, torch.zeros(2, 8), 4)] == [[False, True]] * 2
