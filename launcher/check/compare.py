"""Compares each attempt of the engine with plain PyTorch, and says where they part.

Both start each update from the engine's weights, and the plain optimizer takes the engine's gradient once that has been
compared. Rounding then never builds up, and Adam cannot turn the noise in a zero gradient into a difference.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gacc.launcher.assembly.job import Job
from gacc.launcher.assembly.optimizer import make_optimizer
from gacc.launcher.check import formulas, tolerances
from gacc.launcher.check.observe import Observed, State
from gacc.launcher.check.reference import Draws, Reference, Sums, Tensors, clip_factor, length
from gacc.launcher.check.result import Difference
from gacc.launcher.check.tolerances import Gap
from gacc.launcher.check.unsharded import Unsharded
from gacc.launcher.model.parameters import DTYPES
from gacc.launcher.training.statistics import Totals


def _names(gaps: Sequence[Gap]) -> str:
    names = ", ".join(gap.name for gap in gaps[:4])
    return f"{names} and {len(gaps) - 4} more" if len(gaps) > 4 else names


def _total_distance(gaps: Sequence[Gap]) -> float:
    return math.hypot(*(gap.distance for gap in gaps))


def _miscounted(totals: Totals, lengths: Mapping[str, float]) -> str:
    """The tensor that best explains a wrong norm, and how often it was counted. `lengths` has the true norms."""
    extra = totals.norm**2 - math.hypot(*lengths.values()) ** 2
    errors = {name: abs(totals.squares[name] - size**2) for name, size in lengths.items()}
    if max(errors.values()) > abs(extra) / (2 * len(errors)):  # A tensor's own square is wrong.
        name = max(errors, key=errors.__getitem__)
        extra = totals.squares[name] - lengths[name] ** 2
    else:  # Only their sum is.
        name = min(lengths, key=lambda name: abs(lengths[name] ** 2 - abs(extra)))
    if not lengths[name]:
        return f"{name}, whose gradient is 0"
    return f"{name} {1 + extra / lengths[name] ** 2:.3g} times"


class Comparison:
    def __init__(self, job: Job, reference: Reference, rate: Callable[[int], float], part_size: int) -> None:
        """Starts from the reference's weights. The reference takes at most `part_size` samples at a time."""
        config = job.config
        self._config = config
        self._reference = reference
        self._rate = rate
        self._part_size = part_size
        self._weights = reference.weights()
        self._attempt = 0
        self._step = 0
        self.differences: list[Difference] = []
        self.faults: list[str] = []

        specs = {spec.name: spec for spec in job.tensors}
        sums = {DTYPES[name] for name in (config.accumulation.dtype, config.bucket.reduce_dtype) if name != "auto"}
        dtypes = {job.root.dtype, *reference.dtypes, *sums}
        self._sum_dtype = tolerances.coarsest(sums)
        self._dtype = tolerances.coarsest(dtypes)
        self._may_overflow = torch.float16 in dtypes
        self._optimizer: formulas.Formulas | Unsharded
        if config.optimizer.target in formulas.KNOWN:
            self._optimizer = formulas.Formulas(config.optimizer, specs)
        else:
            self._optimizer = Unsharded(make_optimizer(config), job.state.shard.rules, self._weights, specs)

    def start(self, state: State) -> None:
        moved = self._moved(state)
        if moved:
            self.faults.append(
                f"The first weights differ, starting with {moved}. The task's `model()` must give the same weights "
                "for the same seed."
            )
        self._working_weights(state)

    def attempt(self, seen: Observed, draws: Draws, micro_batches: Sequence[Sequence[Draws]]) -> None:
        """Compares one attempt, given its samples in order and each data-parallel rank's micro-batches."""
        self._reference.begin(draws)
        self._attempt += 1
        totals = seen.attempt.totals
        local_limit = None if self._config.clip.after_reduce else self._config.clip.max_norm
        parts = self._parts(micro_batches, by_rank=bool(local_limit))
        terms = sum(map(self._reference.count, itertools.chain(*parts)))
        if terms != totals.terms:
            self._fault(f"gacc counted {totals.terms} loss terms, and plain PyTorch {terms}.")
            return
        if not seen.attempt.applied and (self._may_overflow or not terms):
            self._skipped(seen)
            return

        exact = self._reference.update(parts, max(terms, 1), local_limit)
        is_finite = terms > 0 and math.isfinite(exact.loss + exact.norm)
        if is_finite != seen.attempt.applied:
            self._wrong_skip(seen)
            return
        if not is_finite:
            self._skipped(seen)
            return

        rounded = self._reference.update(micro_batches, terms, local_limit, seen.attempt.loss_scale, self._sum_dtype)
        if tolerances.beyond_rounding(exact, rounded, self._dtype):
            self._fault(
                f"plain PyTorch itself gives the loss {exact.loss:.7g} for the whole batch, and {rounded.loss:.7g} in "
                "the run's micro-batches and precision. Samples affect each other, or the precision is too low."
            )
            return
        self._scalar("loss", totals.loss, exact.loss, tolerances.loss(totals.loss, exact, rounded, self._dtype))
        self._gradients(seen, exact, rounded, list(itertools.chain(*micro_batches)))
        factor = self._norm(seen, exact, rounded)
        self._changes(seen, frozenset(exact.gradients), factor)
        self._working_weights(seen.state)
        self._step += 1
        self._weights = seen.state.weights
        self._reference.load(self._weights)

    def _parts(self, micro_batches: Sequence[Sequence[Draws]], by_rank: bool) -> list[list[Draws]]:
        """The reference's own parts of an update: all in one share, or `by_rank` in a share for each rank."""
        shares = [list(itertools.chain(*of_rank)) for of_rank in micro_batches]
        if not by_rank:
            shares = [list(itertools.chain(*shares))]
        size = self._part_size
        return [[share[start : start + size] for start in range(0, len(share), size)] for share in shares]

    def _wrong_skip(self, seen: Observed) -> None:
        """Reports an update that only one side would apply."""
        broken = [name for name, square in seen.attempt.totals.squares.items() if not math.isfinite(square)]
        cause = f", for {broken[0]}" if broken else ""
        if seen.attempt.applied:
            self._fault(f"gacc applied the update{cause}, but the plain loss and gradients are not finite.")
        else:
            self._fault(f"gacc skipped the update{cause}, but the plain loss and gradients are finite.")

    def _fault(self, text: str) -> None:
        self.faults.append(f"Attempt {self._attempt}: {text}" if self._attempt else f"At the start, {text}")

    def _record(self, quantity: str, gap: Gap, detail: str) -> None:
        self.differences.append(Difference(self._attempt, quantity, *gap.relative(), detail))

    def _scalar(self, quantity: str, ours: float, theirs: float, gap: Gap) -> None:
        self._record(quantity, gap, f"{ours:.7g}, plain {theirs:.7g}")
        if gap.excess > 1:
            self._fault(f"the {quantity} is {ours:.7g}, and {theirs:.7g} in plain PyTorch.")

    def _tensors(self, quantity: str, gaps: list[Gap]) -> list[Gap]:
        """Records the first tensor that differs, or else the one nearest its tolerance. Returns those that differ."""
        wrong = [gap for gap in gaps if gap.excess > 1]
        if gaps:
            shown = wrong[0] if wrong else max(gaps, key=lambda gap: gap.excess)
            self._record(quantity, shown, shown.name)
        return wrong

    def _moved(self, state: State) -> str | None:
        """The first weight that the engine has other values for."""
        for name, weight in self._weights.items():
            if not torch.equal(weight, state.weights[name]):
                return name
        return None

    def _skipped(self, seen: Observed) -> None:
        moved = self._moved(seen.state)
        why = f"overflow at loss scale {seen.attempt.loss_scale:g}" if seen.attempt.totals.terms else "no loss terms"
        self.differences.append(Difference(self._attempt, "skipped", math.inf if moved else 0.0, 0.0, why))
        if moved:
            self._fault(f"the update was skipped, but {moved} changed.")

    def _working_weights(self, state: State) -> None:
        if state.stale:
            self._fault(f"{state.stale} is not the weight that the optimizer holds. Look at the sharding's gathers.")

    def _gradients(self, seen: Observed, exact: Sums, rounded: Sums, micro_batches: Sequence[Draws]) -> None:
        def against(wanted: Sums, noisy: Sums) -> list[Gap]:
            return list(tolerances.gradients(seen.gradients, seen.attempt.loss_scale, wanted, noisy, self._dtype))

        gaps = against(exact, rounded)
        wrong = self._tensors("gradients", gaps)
        if not wrong:
            return
        averaged = Sums()
        for part in micro_batches:
            weight = 1 / max(self._reference.count(part), 1) / len(micro_batches)
            averaged.add(self._reference.backward(part, weight))
        if _total_distance(against(averaged, averaged)) < 0.25 * _total_distance(gaps):
            hint = "It is the average of the micro-batches' means: accumulation must weigh every loss term alike."
        elif self._config.activation_checkpointing or self._config.offload.activations:
            hint = (
                "Backward runs each block again, and it must compute the same then: look for state that a block's "
                "forward changes. If the check also fails with activation_checkpointing=false and "
                "offload.activations=false, look at the reduction of the buckets."
            )
        elif len(wrong) < len(gaps) / 2 or any(not seen.gradients[gap.name].any() for gap in wrong):
            hint = f"Look at the bucket that holds {_names(wrong)}: it may be dropped, or not reduced."
        else:
            hint = "Look at the accumulation, the loss scale and the reduction of the buckets."
        found, allowed = wrong[0].relative()
        self._fault(
            f"the gradient of {wrong[0].name} differs by {found:.1e}, where {allowed:.1e} is allowed "
            f"({len(wrong)} of {len(gaps)} tensors differ). {hint}"
        )

    def _norm(self, seen: Observed, exact: Sums, rounded: Sums) -> float:
        """Compares the norm and the clipping. Returns the factor that clipping should put on the gradient."""
        assert seen.update is not None
        attempt = seen.attempt
        clip = self._config.clip
        lengths = {name: length(gradient) / attempt.loss_scale for name, gradient in seen.gradients.items()}
        true = math.hypot(*lengths.values())
        factor = clip_factor(true, clip.max_norm if clip.after_reduce else None)
        used_factor = seen.update.grad_scale * attempt.loss_scale
        gap = tolerances.norm(attempt.grad_norm, exact, rounded, self._dtype)
        self._scalar("norm", attempt.grad_norm, exact.norm, gap)
        if not math.isclose(attempt.totals.norm, true, rel_tol=tolerances.SAME_INPUTS):
            self._fault(
                f"the norm is {attempt.totals.norm:.7g}, but gacc's own gradients have the norm {true:.7g}, "
                f"as if it counted {_miscounted(attempt.totals, lengths)}."
            )
        elif not math.isclose(used_factor, factor, rel_tol=tolerances.SAME_INPUTS):
            self._fault(f"clipping multiplied the gradient by {used_factor:.7g}, and plain PyTorch by {factor:.7g}.")
        return factor

    def _wanted(self, seen: Observed, used: frozenset[str], factor: float) -> Iterator[tuple[str, Tensor]]:
        """The change of each weight that the plain optimizer makes, from the engine's gradients."""
        assert seen.update is not None
        lr = self._rate(self._step)
        step = self._step + 1
        changes: Tensors = {}
        if isinstance(self._optimizer, Unsharded):
            update = replace(seen.update, step=step, lr=lr, used=used)
            changes = self._optimizer.changes(self._weights, seen.gradients, update)
        for name, weight in self._weights.items():
            if name in used and isinstance(self._optimizer, formulas.Formulas):
                gradient = seen.gradients[name].double() * (factor / seen.attempt.loss_scale)
                yield name, self._optimizer.change(name, weight, gradient, lr, step)
            elif name in used and name in changes:
                yield name, changes[name]
            else:
                yield name, torch.zeros_like(weight)

    def _changes(self, seen: Observed, used: frozenset[str], factor: float) -> None:
        noise = self._optimizer.noise if isinstance(self._optimizer, formulas.Formulas) else {}
        gaps = [
            tolerances.change(name, self._weights[name], seen.state.weights[name], wanted, noise.get(name, 0.0))
            for name, wanted in self._wanted(seen, used, factor)
        ]
        wrong = self._tensors("weights", gaps)
        if not wrong or self.faults:  # An earlier fault explains it.
            return
        hint = "The gradients agree, so look at the optimizer."
        if self._config.offload.optimizer:
            hint += " Under offload.optimizer=true it runs on the host."
        if wrong[0].name not in used:
            hint = "It has no gradient, so it must not change."
        elif all(gap.name in seen.state.cut for gap in wrong):
            hint += (
                " Only tensors that are cut into shards differ: a sum over a tensor, as in a trust ratio, must be "
                "completed with shard.sum_across."
            )
        found, allowed = wrong[0].relative()
        self._fault(
            f"the change of the weight {wrong[0].name} differs by {found:.1e}, where {allowed:.1e} is allowed "
            f"({len(wrong)} of {len(gaps)} tensors differ). {hint}"
        )
