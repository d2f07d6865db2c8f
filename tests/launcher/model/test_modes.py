import pytest
from torch import nn

from gacc.launcher.model.modes import for_training
from tests.recipes.samples import write_model

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"), "bert")
    return lambda: transformers.AutoModelForMaskedLM.from_pretrained(folder)


def modes(module):
    return {each.training for each in module.modules()}


def test_a_loaded_model_trains_with_dropout_except_where_the_task_chose(load):
    def build():
        model = load()
        model.bert.embeddings.eval()
        return model

    original = nn.Module.train
    assert modes(for_training(load)) == {True}
    model = for_training(build)
    assert (model.training, modes(model.bert.encoder), modes(model.bert.embeddings)) == (True, {True}, {False})
    assert nn.Module.train is original


def test_so_does_one_inside_the_tasks_own_module(load, caplog):
    early = load()

    def build():
        parts = {"early": early, "student": load(), "teacher": load().requires_grad_(False), "still": load().eval()}
        return nn.ModuleDict(parts | {"norm": nn.BatchNorm1d(2).eval()})

    assert [modes(part) for part in for_training(build).values()] == [{False}, {True}, {False}, {False}, {False}]
    assert [record.getMessage().split(",")[0] for record in caplog.records] == ["early is in eval mode"]


def test_a_whole_model_in_eval_mode_is_trained_with_a_warning(caplog):
    assert modes(for_training(lambda: nn.Sequential(nn.Dropout()).eval())) == {True}
    assert "called eval() on the whole model" in caplog.text
