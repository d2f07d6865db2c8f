"""Learning an assistant's replies: on gacc's own Llama where that computes the model, else on `transformers`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gacc.recipes.backbones.llama.backbone import LlamaBackbone
from gacc.recipes.backbones.llama.config import TYPES
from gacc.recipes.hf import HfTask
from gacc.recipes.llama import LlamaTask, is_native
from gacc.recipes.objectives import Chat
from gacc.recipes.objectives.choice import Choice, chosen
from gacc.recipes.task import TextTask


class LlamaSft(LlamaTask):
    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        *,
        init_run: Path | None = None,
        objective: Choice = None,
    ) -> None:
        super().__init__(model, data, run_dir, init_run=init_run, objective=chosen(objective, Chat))


class HfSft(HfTask):
    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        *,
        init_run: Path | None = None,
        objective: Choice = None,
    ) -> None:
        super().__init__(model, data, run_dir, init_run=init_run, objective=chosen(objective, Chat))


def sft(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    run_dir: Path | None = None,
    *,
    init_run: Path | None = None,
    objective: Choice = None,
) -> TextTask:
    model = model or {}
    source = LlamaBackbone(model, run_dir).source
    if source is None or is_native(source, warn=source.config.get("model_type") in TYPES):
        return LlamaSft(model, data, run_dir, init_run=init_run, objective=objective)
    return HfSft(model, data, run_dir, init_run=init_run, objective=objective)
