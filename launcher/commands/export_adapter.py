"""Refusing `gacc export --adapter` where `peft` would not give the model that was trained."""

import logging
from collections.abc import Callable

import torch
from torch import nn

from gacc.launcher.assembly import fakes
from gacc.launcher.assembly.instantiate import make_model
from gacc.launcher.assembly.loaders import example_batch
from gacc.launcher.assembly.samples import training_samples
from gacc.launcher.checkpoint.manifest import Adapter
from gacc.launcher.checkpoint.parts import Reader
from gacc.launcher.config.load import from_dict
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.model import peft_limits
from gacc.launcher.plan import outline
from gacc.launcher.task import Batch, Task, forward_name
from gacc.launcher.task.abilities import Outlines, supports
from gacc.ops import fused

log = logging.getLogger(__name__)


def require_loadable(reader: Reader, task: Callable[[], Task]) -> None:
    """Refuses an adapter that `peft` would get wrong. If the checkpoint has no note of that, the model is tried."""
    adapter = reader.manifest.lora
    assert adapter is not None
    faults = adapter.peft_faults
    if faults is None:
        faults = _faults_in_a_trial(task, from_dict(reader.manifest.config), adapter)
    if faults:
        raise InputError(f"--adapter: {peft_limits.explain(faults)} Leave the flag out, for the merged model.")


def _faults_in_a_trial(make_task: Callable[[], Task], config: Config, adapter: Adapter) -> dict[str, str]:
    """The faults of the task's model after one sample. With an outline it needs neither weights nor data."""
    faults: dict[str, str] = {}
    try:
        task = make_task()
        has_outline = supports(task, Outlines)
        if has_outline:
            model, batch = outline.build(task, config, 1, adapter.token_rows, adapter.with_experts)
            faults = peft_limits.faults(model)
            with fakes.faking():
                fakes.fake_model(model, {})
                _forward_and_backward(task, model, fakes.fake_batch(batch or {}))
        else:
            model = make_model(task, config.seed, config.lora, adapter.token_rows, with_experts=adapter.with_experts)
            faults = peft_limits.faults(model)
            _forward_and_backward(task, model, example_batch(task, training_samples(task, config), 1))
        faults = peft_limits.faults(model)
    except Exception as error:  # The task may need its data, its values or a GPU, and an adapter needs none of them.
        if not faults:
            log.warning(
                "A trial of the model failed (%s), so it is not known whether peft would skip a layer. Compare the "
                "adapter's outputs with the merged export's.",
                outline.brief(error),
            )
    return faults


def _forward_and_backward(task: Task, model: nn.Module, batch: Batch) -> None:
    with fused.using("plain"):
        result = getattr(task, forward_name(task))(model, batch)
    outputs = result.values() if isinstance(result, dict) else [result]
    torch.autograd.backward([output.sum() for output in outputs if output.requires_grad])
