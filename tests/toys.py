"""Small tasks, each awkward in its own way."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gacc.launcher.task import Vocabulary

VOCABULARY, WIDTH, IGNORED = 11, 7, -100


class Block(nn.Module):
    def __init__(self, inner=13, dropout=0.0):
        super().__init__()
        self.up = nn.Linear(WIDTH, inner)
        self.down = nn.Linear(inner, WIDTH, bias=False)
        self.norm = nn.LayerNorm(WIDTH)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return self.norm(x + self.drop(self.down(self.up(x).tanh_())))


class AwkwardModel(nn.Module):
    """Odd shapes, a tied head, a padding row, a scalar, frozen parts, zeros, and a layer that never runs."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        self.blocks = nn.ModuleList([Block(13, dropout), Block(41, dropout), Block(1, dropout)])
        self.blocks[1].up.bias.requires_grad_(False)
        self.blocks[2].down.weight.requires_grad_(False)
        self.blocks[0].idle = nn.Linear(3, 5)
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.zeros = nn.Parameter(torch.zeros(WIDTH, WIDTH))
        self.never = nn.Linear(WIDTH, 2)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.logits(x)

    def logits(self, x):
        return self.head(x * self.gain + x @ self.zeros)


class Stage(nn.Module):
    def __init__(self, task, model, start, end, first, last):
        super().__init__()
        self.score = task.score
        self.embed = model.embed if first else None
        self.blocks = nn.Sequential(*model.blocks[start:end])
        self.head, self.gain, self.zeros = (model.head, model.gain, model.zeros) if last else (None, None, None)

    def forward(self, hidden, batch):
        x = self.blocks(self.embed(batch["ids"]) if hidden is None else hidden)
        return x if self.head is None else self.score(AwkwardModel.logits(self, x), batch)


class Awkward:
    """Token prediction, where samples have 0 to 5 labels."""

    def __init__(self, size=23, unlabelled=(), held_out=0, dropout=0.0):
        self.size, self.unlabelled, self.held_out, self.dropout = size, unlabelled, held_out, dropout

    def model(self):
        return AwkwardModel(self.dropout)

    def dataset(self, split):
        return range(self.size) if split == "train" else range(100, 100 + self.held_out)

    def collate(self, samples, seeds):
        rows = [torch.randint(VOCABULARY, (2, 5), generator=torch.Generator().manual_seed(i)) for i in samples]
        ids, labels = torch.stack(rows).unbind(1)
        for row, sample in zip(labels, samples, strict=True):
            row[0 if sample in self.unlabelled else (sample * 5 + 2) % 6 :] = IGNORED
        return {"ids": ids.contiguous(), "labels": labels.contiguous(), "samples": torch.tensor(samples)}

    def count(self, batch):
        return int((batch["labels"] != IGNORED).sum())

    def logits(self, model, batch):
        return model(batch["ids"])

    def loss(self, model, batch):
        return self.score(self.logits(model, batch), batch)

    def stages(self, model, count):
        cuts = {2: [0, 1, 3], 3: [0, 1, 2, 3], 4: [0, 0, 1, 3, 3]}[count]
        return [Stage(self, model, cuts[i], cuts[i + 1], i == 0, i == count - 1) for i in range(count)]

    def score(self, logits, batch):
        return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten(), reduction="sum")


class Deferring:
    """Makes a task opt in to a meta build, with the values that it would have built."""

    def initialise(self, name, shape):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.model().get_parameter(name)


class Deferred(Deferring, Awkward):
    pass


class Branches(Awkward):
    """Samples in `left` take one of two branches of the same shape, and the rest the other, or none."""

    def __init__(self, left=(0,), right=True, nested=False):
        super().__init__()
        self.left, self.right, self.nested = left, right, nested

    def model(self):
        model = AwkwardModel()
        if self.nested:
            model.blocks[1] = Fork()
        else:
            model.fork = Fork()
        return model

    def logits(self, model, batch):
        samples = batch["samples"].tolist()
        route = [0 if sample in self.left else 1 if self.right else None for sample in samples]
        x = model.embed(batch["ids"])
        for block in model.blocks:
            x = block(x, route) if isinstance(block, Fork) else block(x)
        return model.logits(x if self.nested else model.fork(x, route))


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.ways = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)])

    def forward(self, x, route):
        return torch.stack([row if way is None else self.ways[way](row) for row, way in zip(x, route, strict=True)])


class SharedLayer(Awkward):
    """One layer inside two checkpointed blocks."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant = reentrant

    def model(self):
        model = AwkwardModel()
        model.blocks[1].up = model.blocks[0].up
        model.blocks[1].down = nn.Linear(13, WIDTH)
        return model

    def logits(self, model, batch):
        x = model.embed(batch["ids"])
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return model.logits(x)


class Penalty(Awkward):
    """A loss that calls `torch.autograd.grad`, once with a graph and once without."""

    def loss(self, model, batch):
        x = model.embed(batch["ids"])
        loss = self.score(model.logits(model.blocks[0](x)), batch)
        torch.autograd.grad(loss, [model.blocks[0].up.weight, model.embed.weight], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return loss + 0.1 * slope.square().sum()


class Peeking(Awkward):
    """Reads weights outside their modules, and before those have run."""

    def loss(self, model, batch):
        late = torch.cat([model.blocks[2].up.weight, model.blocks[1].up.weight]).square().sum()
        return super().loss(model, batch) + (0.01 * late + model.head.bias.sum()) * self.count(batch)


class Hooked(Awkward):
    """A weight with a hook, a parametrised one, and a subclass with its own forward."""

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def model(self):
        model = AwkwardModel()
        model.blocks[0].up.weight.register_hook(lambda grad: grad * 3)
        nn.utils.parametrizations.weight_norm(model.blocks[1].down)
        model.blocks[2].up = self.Doubled(WIDTH, 1)
        return model


class Poisoned(Awkward):
    """Samples in `bad` make the loss infinite, or, with `backward`, only one element of one gradient."""

    def __init__(self, bad=(), backward=False, size=1000):
        super().__init__(size)
        self.bad, self.backward = bad, backward

    def logits(self, model, batch):
        poisoned = self.bad == "all" or any(sample in self.bad for sample in batch["samples"].tolist())
        x = model.embed(batch["ids"])
        for index, block in enumerate(model.blocks):
            x = block(x * float("inf") if poisoned and not self.backward and index == 1 else x)
        logits = model.logits(x)
        return logits + (model.gain - model.gain.detach()).sqrt() if poisoned and self.backward else logits


class Vector(nn.Module):
    def __init__(self, values, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(values, dtype=dtype))


class Given:
    """Each sample is `[terms, loss of each, gradient of each]`, for one weight tensor."""

    def __init__(self, weights, samples, dtype="float32", held_out=None):
        self.weights, self.samples, self.dtype, self.held_out = (
            weights,
            samples,
            getattr(torch, dtype),
            held_out,
        )

    def model(self):
        return Vector(self.weights, self.dtype)

    def dataset(self, split):
        return self.samples if split == "train" else self.held_out

    def collate(self, samples, seeds):
        terms, losses, gradients = zip(*samples, strict=True)
        return {
            "terms": torch.tensor(terms),
            "losses": torch.tensor(losses),
            "gradients": torch.tensor(gradients),
        }

    def count(self, batch):
        return int(batch["terms"].sum())

    def loss(self, model, batch):
        moved = ((model.w - model.w.detach()).float() * batch["gradients"]).flatten(1).sum(1)
        return (batch["terms"] * (batch["losses"] + moved)).sum()


class ZeroLogits(Awkward):
    def model(self):
        return Vector([0.0] * 256)

    def logits(self, model, batch):
        return model.w.expand(*batch["ids"].shape, 256)


class NestedBackward(Awkward):
    """Hides a block from the graph, as home-made reentrant checkpointing does."""

    class Hide(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x):
            ctx.blocks, ctx.x = [block], x.detach().requires_grad_()  # The engine would notice a bare module.
            return block(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.blocks[0](ctx.x).backward(grad)
            return None, ctx.x.grad

    def logits(self, model, batch):
        return model.logits(self.Hide.apply(model.blocks[1], model.embed(batch["ids"])))


class Marked(Awkward):
    """Its tokens 8, 9 and 10 have equal rows, and `marks` says which of all it asks about."""

    def __init__(self, marks=(3, 9, 10), **settings):
        super().__init__(**settings)
        self.marks = marks

    def model(self):
        model = super().model()
        model.embed.weight.data[8:] = model.embed.weight.data[8]
        return model

    def vocabulary(self, model):
        return Vocabulary(["embed.weight"], VOCABULARY, self.marks)
