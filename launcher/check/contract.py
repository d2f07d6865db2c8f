"""Whether a task keeps its contract: `loss` is a sum of independent terms, and `count` counts them."""

import math
from typing import NamedTuple

import torch

from gacc.launcher.check import terms
from gacc.launcher.check.reference import Draws, Reference, Sums, flat, norm
from gacc.launcher.model import batch_norm
from gacc.launcher.task import NO_GRADIENT, has_batch_loss
from gacc.launcher.training.guards.averaging import is_mean
from gacc.launcher.training.guards.randomness import COUPLED, unseeded

SAMPLES = 5
"""How many samples are examined."""


class Finding(NamedTuple):
    sound: bool
    text: str


def _gap(one: Sums, other: Sums, limit: float) -> str | None:
    """How two results differ, or None if they agree within `limit`."""
    one_is_broken = math.isfinite(one.loss) != math.isfinite(other.loss)
    if one_is_broken or abs(one.loss - other.loss) > limit / 30 * max(one.loss_bulk, other.loss_bulk):
        return f"the losses are {one.loss:.7g} and {other.loss:.7g}"
    names = one.gradients | other.gradients
    zero = torch.zeros(())
    gap = norm(one.gradients.get(name, zero) - other.gradients.get(name, zero) for name in names)
    size = max(math.hypot(*sums.bulk.values()) for sums in (one, other))
    return f"the gradients differ by {gap / size:.1e} of their size" if gap > limit * size else None


def _fault(reference: Reference, draws: Draws) -> str | None:
    """The first way in which the task breaks its contract."""
    batch_norms = batch_norm.in_use(reference.model)
    if batch_norms:
        layer = batch_norms[0] if batch_norms[0] else "the model"
        return (
            f"Samples affect each other: {layer} is a BatchNorm that sees only a part of the batch, "
            f"{COUPLED}. Leave accumulation.micro_batch and accumulation.steps at auto, or use LayerNorm or GroupNorm."
        )
    unseeded_draws = unseeded(reference.task, reference.samples, draws)
    if unseeded_draws:
        return unseeded_draws
    limit = 3e-3 if reference.dtypes == {torch.float32} else 0.3
    weights = reference.weights()
    whole = reference.backward(draws)
    if not whole.gradients and reference.count(draws):
        return NO_GRADIENT
    for name, parameter in reference.parameters.items():
        if not torch.allclose(flat(parameter), weights[name], rtol=0, atol=0, equal_nan=True):
            return (
                f"The task's `loss` changes the weight {name}, as an Embedding with max_norm does. It does so for "
                "each micro-batch, so no plain run can be compared. Make the change in a callback's on_update."
            )
    gap = _gap(whole, reference.backward(draws), limit)
    if gap:
        return (
            f"The task's `loss` is still random with dropout off, or depends on earlier calls: for the same samples "
            f"twice, {gap}. No two runs can be compared. Draw random numbers in `collate`, from its `seeds`."
        )
    return _fault_in_parts(reference, draws, whole, limit)


def _fault_in_parts(reference: Reference, draws: Draws, whole: Sums, limit: float) -> str | None:
    """What goes wrong when the samples come in two batches. `whole` is their result in one."""
    first = draws[:2]
    rest = draws[2:]
    parts = reference.backward(first)
    parts.add(reference.backward(rest))
    gap = _gap(whole, parts, limit)
    mean = _mean(reference, draws, whole, parts_differ=gap is not None)
    if mean:
        return mean
    count = reference.count(draws)
    first_count = reference.count(first)
    rest_count = reference.count(rest)
    if count != first_count + rest_count:
        return (
            f"The task's `count` is wrong: it does not add up. It is {count} for {len(draws)} samples, but "
            f"{first_count} + {rest_count} for the same ones in two batches. Count the loss terms, without padding."
        )
    if gap is None:
        return None
    if has_batch_loss(reference.task):
        return (
            f"Samples affect each other in `encode`, {COUPLED}: for {len(draws)} samples in one batch and in two, "
            f"{gap}. Look for unmasked padding, and move whatever needs other samples into `batch_loss`."
        )
    return (
        f"Samples affect each other, or a part of `loss` is not a sum over them, {COUPLED}: for {len(draws)} "
        f"samples in one batch and in two, {gap}. Look for in-batch negatives, unmasked padding, a mean, or a "
        "penalty that is not multiplied by `count`. If a sample's loss needs the others, replace `loss` with "
        "`encode` and `batch_loss`, which sees the whole update (docs/tasks.md)."
    )


def _mean(reference: Reference, draws: Draws, whole: Sums, parts_differ: bool) -> str | None:
    """The fault, if the loss is a mean and not a sum."""
    if has_batch_loss(reference.task):
        if is_mean(lambda copies: reference.loss([*draws[:2]] * copies).item()):
            return 'The task\'s `batch_loss` is a mean. Return the sum, as with reduction="sum". gacc divides it.'
        return None
    if not parts_differ:
        return None
    twice = reference.loss([*draws, *draws]).item()
    if not math.isclose(twice, whole.loss, rel_tol=0.05):
        return None
    return (
        f"The task's `loss` is a mean: it is {whole.loss:.5g} for {len(draws)} samples, and {twice:.5g} for each "
        'of them twice. Return the sum of the terms, as with reduction="sum": gacc divides by `count`.'
    )


def examine(reference: Reference, draws: Draws) -> Finding:
    fault = _fault(reference, draws)
    if fault:
        return Finding(False, fault)
    count = reference.count(draws)
    found = terms.find(lambda: reference.loss(draws))
    if found is None:
        return Finding(True, "`loss` and `count` add up; the terms cannot be counted from outside this loss")
    if count in found.counts:
        return Finding(True, f"`loss` and `count` add up, and `count` matches the terms of {found.function}")
    return Finding(
        False,
        f"The task's `count` is wrong: it is {count} for {len(draws)} samples, but their loss is the sum of "
        f"{found.counts[0]} terms of {found.function}. Return that number: gacc divides the loss by it.",
    )
