"""A task with a teacher, the usual ways to change its weights, and a plain PyTorch loop that makes the same changes."""

import copy
import pydoc
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from tests.ranks import configure
from tests.toys import Deferring

WIDTH = 8


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.teacher = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)).requires_grad_(False)
        self.logit_scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        ours = theirs = x
        for student, teacher in zip(self.student, self.teacher, strict=True):
            ours, theirs = student(ours).tanh(), teacher(theirs).tanh()
        return ours * self.logit_scale.exp() + theirs


@torch.no_grad()
def in_place(model, kept):
    for p in model.student.parameters():
        p.clamp_(-0.1, 0.1)


def through_data(model, kept):
    model.logit_scale.data.clamp_(0, 0.25)
    model.student[1].weight.data[::2].zero_()


def through_views(model, kept):
    model.state_dict()["teacher.0.weight"].data.mul_(0.5)
    model.student[1].weight[2].data.zero_()
    model.student[2].bias.detach().data.fill_(0.25)


def own_optimizer(model, kept):
    weight = model.student[2].weight
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight], lr=0.125, fused=True).step()
    weight.grad = None


def cloned(model, kept):
    for p in model.parameters():
        p.data = p.data.clone()


def assigned(model, kept):
    for p in model.parameters():
        p.data = 0.75 * p.data.float()


def transposed(model, kept):
    model.student[0].weight.data = model.student[0].weight.data.t()


def loaded(model, kept):
    model.load_state_dict({name: x.float() * 0.5 + 0.1 for name, x in model.state_dict().items()})


def as_vector(model, kept):
    vector_to_parameters(parameters_to_vector(model.parameters()).detach().roll(1), model.parameters())


def exchanged(model, kept):
    first, second = model.student[0].weight, model.student[2].weight
    first.data, second.data = second.data, first.data


def swapped_and_restored(model, kept):
    old = [p.data for p in model.parameters()]
    for p in model.parameters():
        p.data = torch.zeros_like(p)
    for p, values in zip(model.parameters(), old, strict=True):
        p.data = values


def swapped_for_an_update(model, kept):
    """The weights that are swapped out are kept with no copy, and come back after the next update."""
    if kept:
        model.student.load_state_dict(kept.pop("state"))
        model.logit_scale.data = kept.pop("scale")
        return
    kept.update(state=model.student.state_dict(), scale=model.logit_scale.data)
    for p in (*model.student.parameters(), model.logit_scale):
        p.data = torch.full_like(p, 0.125)


@torch.no_grad()
def teacher_average(model, kept):
    for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
        teacher.mul_(0.5).add_(student, alpha=0.5)


def teacher_assigned(model, kept):
    for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
        teacher.data = teacher.data * 0.5 + student.data * 0.5


def teacher_copied(model, kept):
    model.teacher = copy.deepcopy(model.student).float().requires_grad_(False)


WAYS = [
    in_place,
    through_data,
    through_views,
    own_optimizer,
    cloned,
    assigned,
    transposed,
    loaded,
    as_vector,
    exchanged,
    swapped_and_restored,
    swapped_for_an_update,
    teacher_average,
    teacher_assigned,
    teacher_copied,
]


class Regression:
    """With `way`, the loss changes the weights before its forward."""

    def __init__(self, way=None):
        self.way = way

    def model(self):
        return Pair()

    def dataset(self, split):
        return range(64 if split == "train" else 4)

    def collate(self, samples, seeds):
        rows = [torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(sample)) for sample in samples]
        return dict(zip("xy", torch.stack(rows).unbind(1), strict=True))

    def count(self, batch):
        return len(batch["x"])

    def loss(self, model, batch):
        if self.way and model.training:
            globals()[self.way](model, {})
        return (model(batch["x"]).float() - batch["y"]).square().sum()


class MetaRegression(Deferring, Regression):
    pass


class Changer:
    def __init__(self, way, through_call=False):
        self.change, self.through_call, self.kept = globals()[way], through_call, {}

    def on_update(self, run, row):
        if self.through_call:
            run.call(lambda model: self.change(model, self.kept))
        else:
            self.change(run.model, self.kept)


KEYS = {
    "task._target_": f"{__name__}.Regression",
    "optimizer": "sgd",
    "optimizer.lr": 0.05,
    "optimizer.momentum": 0.5,
    "clip.max_norm": None,
    "batch.size": 4,
}


def plain_loop(keys):
    """The losses, the gradient norms and the last `state_dict()` of torch's own SGD, in fp32."""
    config = configure(keys)
    task = pydoc.locate(config.task.target)(**config.task.model_extra)
    callbacks = [pydoc.locate(slot.target)(**slot.model_extra) for slot in (config.callbacks or {}).values()]
    torch.manual_seed(config.seed)
    model = task.model()
    run = SimpleNamespace(model=model, call=lambda function: function(model), step=0, rank=0)
    optimizer = torch.optim.SGD(model.parameters(), config.optimizer.lr, config.optimizer.momentum)
    losses, norms, size = [], [], config.batch.size
    for callback in callbacks:
        getattr(callback, "on_start", lambda run: None)(run)
    for step in range(config.train.steps):
        optimizer.zero_grad()
        batch = task.collate(list(range(step * size, (step + 1) * size)), [0] * size)
        loss = task.loss(model, batch) / task.count(batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item())
        optimizer.step()
        run.step += 1
        for callback in callbacks:
            callback.on_update(run, {})
    return losses, norms, model.state_dict()
