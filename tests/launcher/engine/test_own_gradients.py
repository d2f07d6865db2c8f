"""A loss that calls `backward()` itself, and hooks that read or change a gradient, give a plain loop's update."""

import pytest
import torch

from tests.launcher.training.changing import KEYS, Regression, plain_loop
from tests.ranks import train, train_each
from tests.toys import Deferring


class Adversarial(Regression):
    """Takes the input's gradient with `backward()`, and then clears the weights' gradients, or leaves them."""

    def __init__(self, then):
        super().__init__()
        self.then = then

    def loss(self, model, batch):
        if not model.training:
            return super().loss(model, batch)
        x = batch["x"].clone().requires_grad_()
        super().loss(model, batch | {"x": x}).backward()
        assert model.student[0].weight.grad.any()
        if self.then != "leave":
            model.zero_grad(set_to_none=self.then == "clear")
        return super().loss(model, batch | {"x": batch["x"] + 0.1 * x.grad.sign()})


class MetaAdversarial(Deferring, Adversarial):
    pass


class Surgery(Regression):
    """Assigns a gradient itself, as PCGrad does."""

    def loss(self, model, batch):
        if model.training:
            model.student[1].bias.grad = batch["x"].sum(0)
        return super().loss(model, batch)


class Noisy(Regression):
    """Swaps other weights in for the forward alone."""

    def loss(self, model, batch):
        weight = model.student[1].weight
        old, weight.data = weight.data, weight.data + 0.5
        loss = super().loss(model, batch)
        weight.data = old
        return loss


class OwnParameter(Regression):
    """Trains a parameter outside the model by itself."""

    def __init__(self):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.zeros(()))

    def loss(self, model, batch):
        if self.offset.grad is not None:
            self.offset.data -= 0.1
            self.offset.grad.zero_()
        return super().loss(model, batch) + self.offset - self.offset.detach()


class LateStart(Regression):
    """Sets a weight in its first forward, as ActNorm does."""

    def loss(self, model, batch):
        if not hasattr(model, "is_ready"):
            model.is_ready = True
            model.student[1].weight.data.mul_(2)
        return super().loss(model, batch)


def mask(parameter):
    parameter.grad[::2] = 0


class Masked(Regression):
    def model(self):
        model = super().model()
        for layer in model.student:
            layer.weight.register_post_accumulate_grad_hook(mask)
        return model


class MetaMasked(Deferring, Masked):
    pass


class Masking:
    def on_start(self, run):
        run.model.student[1].weight.register_post_accumulate_grad_hook(mask)

    def on_update(self, run, row):
        pass


class Saliency:
    def on_update(self, run, row):
        run.model(torch.ones(1, 8, device=run.model.logit_scale.device)).sum().backward()


def task(name, **keys):
    return {"task._target_": f"{__name__}.{name}"} | {f"task.{key}": value for key, value in keys.items()}


RUNS = [
    *(task("MetaAdversarial", then=then) for then in ("clear", "zero", "leave")),
    task("Adversarial", then="clear"),
    *map(task, ("Surgery", "Noisy", "LateStart")),
    task("Masked"),
    task("MetaMasked"),
    {"callbacks.mask": {"_target_": f"{__name__}.Masking"}},
    {"callbacks.saliency": {"_target_": f"{__name__}.Saliency"}},
]
SCALED = {"scaler": "static", "scaler.scale": 64, "accumulation.steps": 2}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"sharding.stage": 0}, marks=pytest.mark.slow),
        {"sharding.stage": 2} | SCALED,
        {"sharding.stage": 3} | SCALED,
    ],
    ids=str,
)
def test_the_update_is_a_plain_loops(layout):
    runs = [KEYS | {"batch.size": 3, "optimizer.lr": 0.02} | keys for keys in RUNS]
    for keys, result in zip(runs, train_each(2, [keys | layout for keys in runs]), strict=True):
        losses, norms, state = plain_loop(keys)
        assert result.column("loss") + result.column("grad_norm") == pytest.approx(losses + norms, rel=1e-5), keys
        torch.testing.assert_close(result.weights, dict(state))


def test_a_parameter_that_the_task_trains_itself_needs_a_gradient_that_is_whole_and_unscaled():
    keys = KEYS | task("OwnParameter")
    assert train(1, keys).column("loss") == pytest.approx(plain_loop(keys)[0], rel=1e-5)
    for ranks, more in ((2, {}), (1, SCALED)):
        assert "task.offset gets a gradient" in train(ranks, keys | more, fails=True).error
