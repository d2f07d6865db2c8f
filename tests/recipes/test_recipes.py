"""The shipped recipe files."""

import pytest
import torch

from gacc.launcher.assembly.instantiate import instantiate
from gacc.launcher.config.compose import Composer
from gacc.launcher.config.source import SHIPPED


def compose(*overrides):
    composer = Composer()
    return composer.validate(composer.compose(overrides), may_fetch=False)


@pytest.mark.parametrize("name", sorted(path.stem for path in (SHIPPED / "recipe").glob("*.yaml")))
def test_every_recipe_composes_with_a_number_for_its_batch(name):
    assert isinstance(compose(f"recipe={name}").batch.size, int)


def test_pretrained_replaces_a_recipes_shape_and_tokenizer_but_not_the_users():
    config = compose("recipe=gpt", "model.pretrained=some/model", "model.heads=8")
    assert (config.model.layers, config.model.hidden, config.model.heads) == (None, None, 8)
    assert config.task.model_extra["data"]["tokenizer"] is None
    config = compose("recipe=gpt", "model.pretrained=some/model", "model=gpt2", "data.tokenizer=bytes")
    assert (config.model.layers, config.data.tokenizer) == (12, "bytes")


@pytest.mark.parametrize(("phase", "peak", "share"), [(1, 6e-3, 0.2843), (2, 4e-3, 0.128)])
def test_bert_large_follows_nvidias_schedule(phase, peak, share):
    config = compose(f"recipe=bert_large_phase{phase}")
    schedule, steps = instantiate(config.schedule, "schedule"), config.train.steps
    for step in (100, steps // 3, steps - 1):
        progress = step / steps
        expected = peak * (progress / share if progress < share else (1 - progress) ** 0.5)
        assert schedule.rate(config.optimizer.lr, step, steps) == pytest.approx(expected, rel=0.02)


def test_gpt2_124m_has_the_parameters_of_gpt2():
    with torch.device("meta"):
        model = instantiate(
            compose("recipe=gpt2_124m", "data.tokenizer=null", "data.vocab_size=50257").task, "task"
        ).blank_model()
    assert sum(parameter.numel() for parameter in model.parameters()) == 124_439_808
