"""Faults for `gacc check` to find: in the engine, as patches, and in tasks and optimizers, as classes."""

import contextlib
import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gacc.launcher.check.rank import check
from gacc.launcher.check.shrink import shrink
from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.engine.routes import Routes
from gacc.launcher.model import parameters, quantised
from gacc.launcher.model.root import Root
from gacc.launcher.strategies import batch_loss
from gacc.launcher.strategies.clipping import GlobalClip
from gacc.launcher.strategies.runner import Sequential
from gacc.launcher.training.statistics import StepStatistics
from gacc.ops import muon
from gacc.ops.optimizers import Lamb
from gacc.ops.shard import Rule
from tests.launcher.strategies.test_batch_loss import Pairs
from tests.ranks import configure, on_ranks
from tests.toys import Awkward


def averaged_means():
    def train(self, micro_batches, weight):
        parts, losses = len(micro_batches) * torch.distributed.get_world_size(), {}
        for index, each in enumerate(micro_batches):
            loss = self.call(each, "loss")
            self._engine.backward(loss, torch.tensor(1 / max(each.terms, 1) / parts), index == len(micro_batches) - 1)
            losses[index] = loss.detach()
        return losses

    return mock.patch.object(Sequential, "train", train)


def _alone(shard):
    shard = copy.copy(shard)
    shard.sum_across = lambda vector: None
    return shard


def shard_ratios(step=Lamb.step):
    return mock.patch.object(Lamb, "step", lambda self, shard, update: step(self, _alone(shard), update))


def one_iteration_less(orthogonalise=muon.orthogonalise):
    return mock.patch.object(muon, "orthogonalise", lambda matrices, steps: orthogonalise(matrices, steps - 1))


def tied_twice(init=StepStatistics.__init__):
    def wrong(self, mesh, engine, shard, holders):
        tied = [tensor.name for bucket in engine.buckets for tensor in bucket.tensors if tensor.tied]
        init(self, mesh, engine, shard, {})
        self._shares[[self._names.index(name) for name in tied]] *= 2

    return mock.patch.object(StepStatistics, "__init__", wrong)


def dropped_bucket(reduce=Routes.reduce):
    return mock.patch.object(Routes, "reduce", lambda self, i, flat: iter(()) if i == 1 else reduce(self, i, flat))


def unquantised_reference():
    return mock.patch.object(quantised, "round_")


def no_gathers():
    return mock.patch.object(FlatEngine, "publish", lambda self: None)


def no_clipping():
    return mock.patch.object(GlobalClip, "after_reduce", lambda self, norm, local: (norm, 1.0))


def decay_everywhere():
    return mock.patch.object(parameters, "rules", lambda tensors, _: {tensor.name: Rule() for tensor in tensors})


def masks_by_row(call=Root.__call__):
    def wrong(self, batch, method="loss", hidden=None, seeds=()):
        return call(self, batch, method, hidden, range(len(seeds)))

    return mock.patch.object(Root, "__call__", wrong)


def halved_row_gradients(surrogate=batch_loss.surrogate):
    return mock.patch.object(batch_loss, "surrogate", lambda *arguments: surrogate(*arguments) / 2)


class ShardLamb(Lamb):
    def step(self, shard, update):
        super().step(_alone(shard), update)


class SoundLamb(Lamb):
    pass


class Mean(Awkward):
    def loss(self, model, batch):
        return super().loss(model, batch) / max(self.count(batch), 1)


class CountsBatches(Awkward):
    def count(self, batch):
        return 1


class CountsPadding(Awkward):
    def count(self, batch):
        return batch["labels"].numel()


class Masked(Awkward):
    def score(self, logits, batch):
        labels = batch["labels"].flatten()
        return (F.cross_entropy(logits.flatten(0, 1), labels.clamp(min=0), reduction="none") * (labels >= 0)).sum()


class MaskedCountsSamples(Masked):
    def count(self, batch):
        return len(batch["labels"])


class Noisy(Awkward):
    def logits(self, model, batch):
        return model(batch["ids"]) + torch.randn(11)


class NoisyCollate(Awkward):
    def collate(self, samples, seeds):
        return super().collate(samples, seeds) | {"ids": torch.randint(11, (len(samples), 5))}


class Centred(Awkward):
    def logits(self, model, batch):
        logits = model(batch["ids"])
        return logits - logits.mean(0)


class InBatchNegatives(Pairs):
    batch_loss = None

    def loss(self, model, batch):
        return Pairs.batch_loss(self, self.encode(model, batch))


class CentredRows(Pairs):
    def encode(self, model, batch):
        outputs = super().encode(model, batch)
        return outputs | {"query": outputs["query"] - outputs["query"].mean(0)}


class CentredLater(Awkward):
    """Sound on the samples that the task is examined with."""

    def logits(self, model, batch):
        logits = model(batch["ids"])
        return logits - logits.mean(0) * (batch["samples"].max() > 5)


class Renorming(Awkward):
    def model(self):
        model = super().model()
        model.embed.max_norm = 1.0
        return model


class Detached(Awkward):
    def loss(self, model, batch):
        return super().loss(model, batch).detach()


class Normed(Awkward):
    def model(self):
        model = super().model()
        model.blocks[0].norm = nn.BatchNorm1d(5)
        return model


class Dropping(Awkward):
    """Dropout as a module, as a float of a layer, and as a call."""

    def model(self):
        model = Awkward(dropout=0.5).model()
        model.attention = nn.MultiheadAttention(11, 1, dropout=0.5, batch_first=True)
        return model

    def logits(self, model, batch):
        x = F.dropout(model(batch["ids"]), 0.5)
        return model.attention(x, x, x)[0]


class Switching(Awkward):
    """Its loss changes a block only for the forward, so a block that backward runs again computes something else."""

    def loss(self, model, batch):
        norm = model.blocks[0].norm
        with mock.patch.object(norm, "eps", 10.0):
            return super().loss(model, batch)


class Sorted(Awkward):
    """Its rows are not in the samples' order, and it has a rate in a call that it checkpoints."""

    def collate(self, samples, seeds):
        return super().collate(samples[::-1], seeds[::-1])

    def logits(self, model, batch):
        return checkpoint(lambda x: F.dropout(x.tanh(), 0.2).tanh(), model(batch["ids"]), use_reentrant=False)


def _check_each(config, world, cases):
    verdicts = {}
    for name, (each, fault) in cases.items():
        with fault() if fault else contextlib.nullcontext():
            verdicts[name] = check(each, world, 3, 16)
    return verdicts


def check_each(ranks, cases):
    """`cases` maps a name to dotted keys, of which `fault` is a patch. The ranks start only once."""
    ready = {}
    for name, keys in cases.items():
        config = configure({"launch.nproc": ranks, "batch.size": 64} | {k: v for k, v in keys.items() if k != "fault"})
        ready[name] = shrink(config, gpus=0).config, keys.get("fault")
    return on_ranks(ranks, _check_each, {}, ready)[0]
