"""Scoring the model on the held-out data. Each sample counts once, on any number of ranks."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from gacc.launcher.assembly.job import Job, build_job
from gacc.launcher.checkpoint import base, branch, directory
from gacc.launcher.cluster import watchdog
from gacc.launcher.config.schema import Config, Constant, Sgd
from gacc.launcher.data import order
from gacc.launcher.data.fetching import seed_generators
from gacc.launcher.data.loader import BatchLoader, raise_fault
from gacc.launcher.data.mix import Mix
from gacc.launcher.distributed.world import World
from gacc.launcher.errors import BadSample, InputError, SavesFirst
from gacc.launcher.io import run_folder
from gacc.launcher.model.modes import evaluating
from gacc.launcher.report.records import Outcome
from gacc.launcher.task import has_method, takes
from gacc.launcher.training import predictions, sampling
from gacc.launcher.training.guards.start import compare_metrics

log = logging.getLogger(__name__)

Scores = dict[str, float | None]


def evaluate(job: Job, guarded: bool = False, most: int | None = None) -> Scores:
    """The fields of an eval row. With `guarded`, it also warns of a metric that is no sum.

    With `most`, it is a trial on that many samples of each source.
    """
    job.state.synchronize()
    scores = _Evaluation(job, most).scores(guarded)
    if job.state.ema is not None:
        job.changes.absorb()  # Before each swap, which writes over the working weights.
        with job.state.averaged():
            averaged = _Evaluation(job, most).scores()
            job.changes.absorb()
        scores |= {f"eval_ema_{name.removeprefix('eval_')}": value for name, value in averaged.items()}
    return scores


class _Evaluation:
    """One pass over the evaluation data, with the weights that the model has now."""

    def __init__(self, job: Job, most: int | None) -> None:
        assert job.state.eval is not None
        self._job, self._loader, self._most = job, job.state.eval, most
        self._predicts = predictions.are_scored(job.root.task)
        self._rows: list[predictions.Rows] = []
        stage = job.root.stage
        if self._predicts and stage is not None and not job.world.gather(takes(stage, "predict", 2))[-1]:
            raise InputError("The task has `score`, so its last pipeline stage needs predict(hidden, batch).")

    @torch.no_grad()
    def scores(self, guarded: bool = False) -> Scores:
        job, loader, samples = self._job, self._loader, self._loader.samples
        try:
            with evaluating(job.root):
                means = self._of_sources(samples) if isinstance(samples, Mix) else _means(*self._sums(loader))
                if guarded and has_method(job.root.task, "metrics"):
                    compare_metrics(loader, job.runner, job.world)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise InputError(
                "The task takes a gradient during evaluation, which runs under torch.no_grad(). "
                "Put that part of `loss` or `metrics` under `with torch.enable_grad():`."
            ) from None
        if getattr(job.root.task, "perplexity", False) is True and (loss := means["eval_loss"]) is not None:
            means["perplexity"] = math.inf if loss > 700 else math.exp(loss)
        return means | self._task_scores(means) if self._predicts else means

    def _sums(self, loader: BatchLoader, first: int = 0) -> tuple[Counter[str], int]:
        """The sum of each score over all ranks, and the number of loss terms. Rows are numbered from `first`."""
        job = self._job
        sums: dict[str, Tensor] = {}
        terms, fault = 0, None

        def add(scores: Mapping[str, Tensor]) -> None:
            sums.update({name: value.double() + sums.get(name, 0.0) for name, value in scores.items()})

        for micro_batches in loader.once(self._most):
            for micro_batch in micro_batches:
                watchdog.beat()
                seed_generators(order.seed_of(job.config.seed, *micro_batch.indices[:1]), job.world.device)
                scores, fault = job.runner.evaluate(micro_batch), fault or micro_batch.fault
                terms += micro_batch.terms if scores else 0
                add(scores)
                if self._predicts and micro_batch.batch is not None:
                    outputs = job.runner.call(micro_batch, "predict")
                    if scores and isinstance(outputs, Mapping):  # A filler and an earlier stage have no scores.
                        self._rows.append(predictions.checked(outputs, [first + i for i in micro_batch.indices]))
            add(job.runner.evaluate_together(micro_batches))
        totals: Counter[str] = Counter()
        gathered = job.world.gather((terms, {name: value.item() for name, value in sums.items()}, fault))
        raise_fault(fault for *_, fault in gathered)
        for _, part, _ in gathered:
            totals.update(part)
        return totals, sum(own for own, *_ in gathered)

    def _of_sources(self, mix: Mix) -> Scores:
        """The scores that samples drawn by the mix's weights would have, and the loss of each source with a name."""
        weighted: defaultdict[str, float] = defaultdict(float)
        count, first, losses = 0.0, 0, {}
        for name, source in mix.sources.items():
            totals, terms = self._sums(replace(self._loader, samples=source.samples), first)
            first += len(source.samples)
            if name:
                losses[f"eval_loss/{name}"] = _means(totals, terms).get("eval_loss")
            if factor := float(mix.shares[name] / len(source.samples)):
                count += factor * terms
                for score, total in totals.items():
                    weighted[score] += factor * total
        return _means(weighted, count) | losses

    def _task_scores(self, taken: Scores) -> dict[str, float]:
        """Has rank 0 score the rows of all the ranks."""
        job = self._job
        parts = list(filter(None, job.world.collect(predictions.in_order(self._rows) if self._rows else None)))
        result: dict[str, float] | SavesFirst = {}
        if parts:
            seed_generators(order.seed_of(job.config.seed))
            try:
                result = predictions.score(job.root.task, parts, taken)
            except (predictions.ScoreFailed, InputError) as error:
                result = error if isinstance(error, SavesFirst) else BadSample(str(error))
        elif job.world.rank == 0 and self._most:  # The two methods may be helpers of the task's own.
            log.warning("The task's predict returns no dict of tensors, so its score is not called.")
        if isinstance(result := job.world.broadcast_object(result), SavesFirst):
            raise result
        return result


def _means(totals: Mapping[str, float], count: float) -> Scores:
    return {name: total / count if count else None for name, total in totals.items()}


def score(config: Config, world: World) -> Outcome:
    """One rank of `gacc eval`: scores the weights of `run.dir`, else those that the config would start from."""
    named = {"run.dir": config.run.dir, branch.KEY: config.checkpoint.branch_from}
    key, path = next(((k, v) for k, v in named.items() if v), ("checkpoint.init_from", config.checkpoint.init_from))
    reader = None if path is None else directory.open_path(Path(path), f"{key}=", world)
    if reader is not None:  # The task finds the assets that the run kept.
        config = config.in_folder(run_folder.run_of(reader.folder))
    # No update is made, so there need be no moments and no compiled optimizer.
    config = config.override({"optimizer": Sgd(), "schedule": Constant(), "ops.backend": "torch", "callbacks": None})
    if reader is None or "ema" not in reader.manifest.states:
        config = config.override({"ema.decay": None})
    adapter = None if reader is None else reader.manifest.lora
    job = build_job(config, world, blank=reader is not None, base=base.of(reader), saved=adapter)
    sampling.check(job)
    if job.state.eval is None and not config.eval.prompts:
        raise InputError("There is nothing to score: the task's dataset('eval') has no samples.")
    if reader is not None:
        job.state.load(reader, moments=False, exact=True)
    watchdog.start_clock(world)
    step = 0 if reader is None else reader.manifest.progress.step
    with job.changes.following():
        return Outcome(step, scores={} if job.state.eval is None else evaluate(job), samples=sampling.sample(job))
