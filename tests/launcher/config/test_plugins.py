import re
import sys

import pytest

from gacc.launcher.config.load import from_dict
from gacc.launcher.config.nodes import Slot
from gacc.launcher.config.plugins import arguments, build, locate
from gacc.launcher.errors import InputError

MODULE = """
def plain(gamma=1):
    return {"gamma": gamma}

def asking(lr, shard, eps):
    return {"lr": lr, "shard": shard, "eps": eps}

def anything(**keys):
    return keys

def needy(gamma):
    return gamma

import torch
from gacc.ops.optimizers import Lamb
from gacc.recipes.gpt import GptTask

class Keeping:
    def __init__(self, gamma=1, **keys):
        self.keys = keys

class OwnLamb(Keeping, Lamb):
    pass

class OwnAdam(Keeping, torch.optim.Adam):
    pass

class OwnGpt(Keeping, GptTask):
    pass

class Unrelated(Keeping):
    pass

def broken():
    raise TypeError("the user's own")
"""


@pytest.fixture(autouse=True)
def modules_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "own_plugins.py").write_text(MODULE)
    (tmp_path / "own_broken.py").write_text("import not_installed_anywhere")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("own_plugins", None)


def optimizer(target, **keys):
    config = from_dict({"task": {"_target_": "a.B"}, "optimizer": {"_target_": target, **keys}})
    return build(config.optimizer, "optimizer", shard="shard", world="world")


def test_launcher_keys_and_context_go_only_to_those_who_ask():
    assert optimizer("own_plugins.plain", lr=0.5, gamma=2) == {"gamma": 2}
    assert optimizer("own_plugins.anything", lr=0.5, gamma=2) == {"gamma": 2}
    assert optimizer("own_plugins.asking", lr=0.5) == {"lr": 0.5, "shard": "shard", "eps": 1e-8}


def test_keys_that_the_user_did_not_choose_are_dropped():
    assert optimizer("own_plugins.plain", betas=[0.9, 0.999]) == {"gamma": 1}
    assert optimizer("own_plugins.plain", eps=0.5, _inherited_=["eps"]) == {"gamma": 1}


@pytest.mark.parametrize(
    ("name", "kind", "key"),
    [("optimizer", "OwnLamb", "eps"), ("optimizer", "OwnAdam", "eps"), ("task", "OwnGpt", "bias")],
)
def test_the_kwargs_of_a_stock_class_s_subclass_are_its_parent_s_arguments(name, kind, key):
    def given(kind, **keys):
        slot = Slot.model_validate({"_target_": f"own_plugins.{kind}", **keys})
        return arguments(slot, name, locate(slot.target, name), shard=None, params=None, model=None, data=None)

    assert given(kind, gamma=2, **{key: 3}).items() >= {"gamma": 2, key: 3}.items()
    with pytest.raises(InputError, match="takes no argument gama"):
        given(kind, gama=2)
    assert given("Unrelated", gama=2) == {"gama": 2}


@pytest.mark.parametrize(
    ("target", "keys", "message"),
    [
        ("own_plugins.plain", {"eps": 0.5}, "optimizer.eps is set, but own_plugins.plain takes no argument"),
        ("own_plugins.plain", {"gama": 2}, "Did you mean optimizer.gamma?"),
        ("own_plugins.needy", {}, "optimizer.gamma=VALUE"),
        ("own_plugins.plian", {}, "Did you mean plain?"),
        ("own_plugin.plain", {}, "cannot find own_plugin"),
        ("own_plugins", {}, "my_module.MyClass"),
        ("os.sep", {}, "not a class"),
    ],
)
def test_a_mistake_in_the_config_is_an_input_error(target, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        optimizer(target, **keys)


def test_errors_in_the_users_code_pass_through():
    with pytest.raises(TypeError, match="the user's own"):
        optimizer("own_plugins.broken")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        optimizer("own_broken.Thing")
