import logging

import pytest
from torch import nn

from gacc.launcher.model.modes import set_training_modes
from tests.recipes.samples import write_model

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"), "bert")
    return lambda: transformers.AutoModelForMaskedLM.from_pretrained(folder, hidden_dropout_prob=0.1)


def modes(module):
    return {each.training for each in module.modules()}


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING and "gacc" in each.name]


def test_a_loaded_model_trains_with_dropout_and_says_so(load, caplog):
    caplog.set_level(logging.INFO, "gacc")
    model = load()
    set_training_modes(model)
    assert modes(model) == {True}
    assert warnings(caplog) == []
    assert "trains in training mode" in caplog.text


def test_the_modes_that_a_task_sets_after_train_are_kept(load, caplog):
    model = load().train()
    model.bert.embeddings.eval()
    set_training_modes(model)
    assert (model.training, modes(model.bert.encoder), modes(model.bert.embeddings)) == (True, {True}, {False})
    assert warnings(caplog) == []

    model.bert.eval()
    set_training_modes(model)
    assert (modes(model.cls), modes(model.bert)) == ({True}, {False})
    assert [each.split(",")[0] for each in warnings(caplog)] == ["bert is in eval mode"]


def test_inside_the_tasks_own_module_only_a_trainable_loaded_part_changes(load, caplog):
    parts = {
        "student": load(),
        "teacher": load().requires_grad_(False),
        "wrapped": nn.Sequential(load()).eval(),
        "norm": nn.BatchNorm1d(2).eval(),
        "table": nn.Embedding(2, 2).eval(),
    }
    set_training_modes(nn.ModuleDict(parts))
    assert [modes(part) for part in parts.values()] == [{True}, {False}, {False}, {False}, {False}]
    assert warnings(caplog) == []


@pytest.mark.parametrize(("name", "mode"), [("bert.embeddings", "training"), ("teacher", "eval")])
def test_a_frozen_part_of_a_loaded_model_gets_a_warning_that_names_its_mode(load, caplog, name, mode):
    model = load()
    model.teacher = load()
    part = model.get_submodule(name).requires_grad_(False)
    set_training_modes(model)
    assert (modes(part), modes(model.bert.encoder)) == ({mode == "training"}, {True})
    (warning,) = warnings(caplog)
    assert f"frozen part {name} should have, and runs that in {mode} mode" in warning


def test_a_whole_model_in_eval_mode_is_trained_with_a_warning(caplog):
    model = nn.Sequential(nn.Dropout()).eval()
    set_training_modes(model)
    assert modes(model) == {True}
    assert "called eval() on the whole model" in caplog.text
