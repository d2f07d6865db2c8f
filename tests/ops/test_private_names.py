from pathlib import Path

import pytest

from tests.ops.private_names import private_names

REPO = Path(__file__).parents[2]


def test_only_one_module_uses_private_names_of_torch():
    files = {path for folder in ("launcher", "ops", "recipes") for path in (REPO / folder).rglob("*.py")}
    files.remove(REPO / "ops/torch_private.py")
    uses = [f"{path}:{line}: {name}" for path in files for name, line in private_names(path.read_text()).items()]
    assert sorted(uses) == [], "Use a public way, or add the name to ops/torch_private.py, with a test."


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("torch._C._is_fwd_grad_enabled()", {"_is_fwd_grad_enabled"}),
        ("from torch.utils._pytree import tree_map\ntree_map(f, x)", {"tree_map"}),
        ("from torch import nn\nnn.modules.batchnorm._BatchNorm.forward", {"_BatchNorm"}),
        ("import torch.distributed.distributed_c10d as c10d\nc10d._get_default_store()", {"_get_default_store"}),
        ("layer._parameters, x.grad._version, getattr(x, '_base')", {"_parameters", "_version", "_base"}),
        ("node._saved_self", {"_saved_self"}),
        ("self._parameters = []\nself._parameters, row._replace(), torch.__version__", set()),
    ],
)
def test_each_way_to_use_one_is_found(source, names):
    assert private_names(source).keys() == names
