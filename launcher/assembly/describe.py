"""Phase 1, describe: the model's trainable tensors and its blocks. It needs only shapes, so a meta model will do."""

from collections.abc import Callable

import torch
from torch import nn

from gacc.launcher.assembly.instantiate import instantiate
from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.mesh import Mesh
from gacc.launcher.engine.interface import Setup
from gacc.launcher.model import blocks, parameters
from gacc.launcher.model.root import Root
from gacc.launcher.task import Batch, Task


def describe(
    config: Config, mesh: Mesh, task: Task, model: nn.Module, dtype: torch.dtype, example: Callable[[], Batch]
) -> Setup:
    """The setup of the whole model, before any pipeline split."""
    root, found = Root(task, model, mesh.world.device, dtype), blocks.find(task, model)
    bucketing = instantiate(config.bucket, "bucket")
    return Setup(config, mesh, root, parameters.describe(model, dtype, found), found, (), bucketing, example)
