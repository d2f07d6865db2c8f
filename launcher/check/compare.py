"""Compares each attempt of the engine with plain PyTorch, and says where they part.

Both start each update from the engine's weights, and the plain optimizer takes the engine's gradient once that has been
compared. Rounding then never builds up, and Adam cannot turn the noise in a zero gradient into a difference.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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


def _names(gaps: Sequence[Gap]) -> str:
    return ", ".join(gap.name for gap in gaps[:4]) + (f" and {len(gaps) - 4} more" if len(gaps) > 4 else "")


class Comparison:
    def __init__(self, job: Job, reference: Reference, rate: Callable[[int], float], part_size: int) -> None:
        """Starts from the reference's weights. The reference takes at most `part_size` samples at a time."""
        config = self._config = job.config
        self._reference, self._rate, self._part_size = reference, rate, part_size
        self._weights = reference.weights()
        self._attempt = self._step = 0
        self.differences: list[Difference] = []
        self.faults: list[str] = []

        specs = {spec.name: spec for spec in job.tensors}
        sums = {DTYPES[name] for name in (config.accumulation.dtype, config.bucket.reduce_dtype) if name != "auto"}
        dtypes = {job.root.dtype, *reference.dtypes, *sums}
        self._sum_dtype, self._dtype = tolerances.coarsest(sums), tolerances.coarsest(dtypes)
        self._may_overflow = torch.float16 in dtypes
        self._optimizer: formulas.Formulas | Unsharded
        if config.optimizer.target in formulas.KNOWN:
            self._optimizer = formulas.Formulas(config.optimizer, specs)
        else:
            self._optimizer = Unsharded(make_optimizer(config), job.state.shard.rules, self._weights, specs)

    def start(self, state: State) -> None:
        if moved := self._moved(state):
            self.faults.append(
                f"The first weights differ, starting with {moved}. The task's `model()` must give the same weights "
                "for the same seed."
            )
        self._working_weights(state)

    def attempt(self, seen: Observed, draws: Draws, micro_batches: Sequence[Sequence[Draws]]) -> None:
        """Compares one attempt, given its samples in order and each data-parallel rank's micro-batches."""
        self._reference.begin(draws)
        self._attempt += 1
        config, totals, scale = self._config, seen.attempt.totals, seen.attempt.loss_scale
        local_limit = None if config.clip.after_reduce else config.clip.max_norm
        shares = [list(itertools.chain(*parts)) for parts in micro_batches]
        shares = shares if local_limit else [list(itertools.chain(*shares))]
        parts = [[share[i : i + self._part_size] for i in range(0, len(share), self._part_size)] for share in shares]
        terms = sum(map(self._reference.count, itertools.chain(*parts)))
        if terms != totals.terms:
            return self._fault(f"gacc counted {totals.terms} loss terms, and plain PyTorch {terms}.")
        if not seen.attempt.applied and (self._may_overflow or not terms):
            return self._skipped(seen)

        exact = self._reference.update(parts, max(terms, 1), local_limit)
        finite = terms > 0 and math.isfinite(exact.loss + exact.norm)
        if finite != seen.attempt.applied:
            ours, theirs = ("skipped", "are") if finite else ("applied", "are not")
            broken = next((f", for {name}" for name, x in totals.squares.items() if not math.isfinite(x)), "")
            return self._fault(f"gacc {ours} the update{broken}, but the plain loss and gradients {theirs} finite.")
        if not finite:
            return self._skipped(seen)

        rounded = self._reference.update(micro_batches, terms, local_limit, scale, self._sum_dtype)
        if tolerances.beyond_rounding(exact, rounded, self._dtype):
            return self._fault(
                f"plain PyTorch itself gives the loss {exact.loss:.7g} for the whole batch, and {rounded.loss:.7g} in "
                "the run's micro-batches and precision. Samples affect each other, or the precision is too low."
            )
        self._scalar("loss", totals.loss, exact.loss, tolerances.loss(totals.loss, exact, rounded, self._dtype))
        self._gradients(seen, exact, rounded, list(itertools.chain(*micro_batches)))
        factor = self._norm(seen, exact, rounded)
        self._changes(seen, frozenset(exact.gradients), factor)
        self._working_weights(seen.state)
        self._step += 1
        self._weights = seen.state.weights
        return self._reference.load(self._weights)

    def _fault(self, text: str) -> None:
        self.faults.append(f"Attempt {self._attempt}: {text}" if self._attempt else f"At the start, {text}")

    def _record(self, quantity: str, gap: Gap, detail: str) -> None:
        self.differences.append(Difference(self._attempt, quantity, *gap.relative(), detail))

    def _scalar(self, quantity: str, ours: float, theirs: float, gap: Gap) -> None:
        self._record(quantity, gap, f"{ours:.7g}, plain {theirs:.7g}")
        if gap.excess > 1:
            self._fault(f"the {quantity} is {ours:.7g}, and {theirs:.7g} in plain PyTorch.")

    def _tensors(self, quantity: str, gaps: list[Gap]) -> list[Gap]:
        """Records the first tensor that differs, else the closest call. Returns those that differ."""
        wrong = [gap for gap in gaps if gap.excess > 1]
        if shown := (wrong or sorted(gaps, key=lambda gap: -gap.excess)):
            self._record(quantity, shown[0], shown[0].name)
        return wrong

    def _moved(self, state: State) -> str | None:
        return next((name for name, x in self._weights.items() if not torch.equal(x, state.weights[name])), None)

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
        if not (wrong := self._tensors("gradients", gaps)):
            return
        averaged = Sums()
        for part in micro_batches:
            averaged.add(self._reference.backward(part, 1 / max(self._reference.count(part), 1) / len(micro_batches)))
        if math.hypot(*(gap.distance for gap in against(averaged, averaged))) < 0.25 * math.hypot(
            *(gap.distance for gap in gaps)
        ):
            hint = "It is the average of the micro-batches' means: accumulation must weigh every loss term alike."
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
        attempt, clip = seen.attempt, self._config.clip
        lengths = {name: length(seen.gradients[name]) / attempt.loss_scale for name in seen.gradients}
        true = math.hypot(*lengths.values())
        factor = clip_factor(true, clip.max_norm if clip.after_reduce else None)
        self._scalar(
            "norm", attempt.grad_norm, exact.norm, tolerances.norm(attempt.grad_norm, exact, rounded, self._dtype)
        )
        if not math.isclose(attempt.totals.norm, true, rel_tol=tolerances.SAME_INPUTS):
            extra = attempt.totals.norm**2 - true**2
            errors = {name: abs(attempt.totals.squares[name] - size**2) for name, size in lengths.items()}
            if max(errors.values()) > abs(extra) / (2 * len(errors)):
                name = max(errors, key=errors.__getitem__)
                extra = attempt.totals.squares[name] - lengths[name] ** 2
            else:
                name = min(lengths, key=lambda name: abs(lengths[name] ** 2 - abs(extra)))
            times = f" {1 + extra / lengths[name] ** 2:.3g} times" if lengths[name] else ", whose gradient is 0"
            self._fault(
                f"the norm is {attempt.totals.norm:.7g}, but gacc's own gradients have the norm {true:.7g}, "
                f"as if it counted {name}{times}."
            )
        elif not math.isclose(
            used := seen.update.grad_scale * attempt.loss_scale, factor, rel_tol=tolerances.SAME_INPUTS
        ):
            self._fault(f"clipping multiplied the gradient by {used:.7g}, and plain PyTorch by {factor:.7g}.")
        return factor

    def _wanted(self, seen: Observed, used: frozenset[str], factor: float) -> Iterator[tuple[str, Tensor]]:
        assert seen.update is not None
        lr, step = self._rate(self._step), self._step + 1
        own: Tensors = {}
        if isinstance(self._optimizer, Unsharded):
            own = self._optimizer.changes(
                self._weights, seen.gradients, replace(seen.update, step=step, lr=lr, used=used)
            )
        for name, weight in self._weights.items():
            if name in used and isinstance(self._optimizer, formulas.Formulas):
                gradient = seen.gradients[name].double() * (factor / seen.attempt.loss_scale)
                yield name, self._optimizer.change(name, weight, gradient, lr, step)
            else:
                yield name, own[name] if name in own and name in used else torch.zeros_like(weight)

    def _changes(self, seen: Observed, used: frozenset[str], factor: float) -> None:
        after, explained = seen.state.weights, bool(self.faults)
        noise = self._optimizer.noise if isinstance(self._optimizer, formulas.Formulas) else {}
        gaps = [
            tolerances.change(name, self._weights[name], after[name], wanted, noise.get(name, 0.0))
            for name, wanted in self._wanted(seen, used, factor)
        ]
        if not (wrong := self._tensors("weights", gaps)) or explained:
            return
        hint = "The gradients agree, so look at the optimizer."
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
