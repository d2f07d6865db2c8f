"""Teaching a causal model from another, on conversations or on text."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.hf.backbone import HfBackbone
from gacc.recipes.backbones.llama.backbone import LlamaBackbone
from gacc.recipes.backbones.llama.config import TYPES
from gacc.recipes.data.kinds import has_conversations
from gacc.recipes.hub.source import Borrowed, Pretrained
from gacc.recipes.llama import is_native
from gacc.recipes.objectives import DistillChat, DistillText
from gacc.recipes.objectives.choice import KEY as OBJECTIVE
from gacc.recipes.objectives.choice import Choice, changed, chosen
from gacc.recipes.settings import Data
from gacc.recipes.task import TextTask
from gacc.recipes.teacher import KEY, Teacher
from gacc.recipes.validation import validated

_BY_DATA = {"chat": DistillChat, "causal": DistillText}


def distill(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    run_dir: Path | None = None,
    *,
    init_run: Path | None = None,
    teacher: str | None = None,
    temperature: float = 1.0,
    divergence: str = "forward",
    hard_weight: float = 0.0,
    objective: Choice = None,
) -> TextTask:
    """`objective` is `chat` for conversations or `causal` for text. By default the data's first row decides."""
    if not isinstance(teacher, str) or not teacher:
        problem = "is not set" if teacher in (None, "") else f"cannot be {teacher!r}"
        raise InputError(
            f"{KEY} {problem}. Name a hub model or a folder, as in {KEY}=HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    settings = changed(temperature=(temperature, 1.0), divergence=(divergence, "forward"), hard_weight=(hard_weight, 0))
    if objective is None:
        objective = "chat" if has_conversations(validated(Data, data, "data"), run_dir) else "causal"
    if isinstance(objective, str) and "." not in objective:
        if objective not in _BY_DATA:
            raise InputError(
                f"{OBJECTIVE} cannot be {objective!r}. Valid: chat, causal, or your own as my_module.Mine."
            )
        made = chosen(None, _BY_DATA[objective], **settings)
    else:
        made = chosen(objective, DistillChat, **settings)
    model = model or {}
    student = _kind(LlamaBackbone(model, run_dir).source)(model, run_dir, init_run=init_run)
    return TextTask(student, made, made.corpus(data, student), Teacher(teacher, partial(_teacher, teacher, run_dir)))


def _kind(source: Pretrained | None) -> type[Backbone]:
    is_own = source is None or is_native(source, warn=source.config.get("model_type") in TYPES)
    return LlamaBackbone if is_own else HfBackbone


def _teacher(name: str, run_dir: Path | None) -> Backbone:
    source = Borrowed(name, run_dir)
    backbone = (LlamaBackbone if is_native(source, warn=False) else HfBackbone)({"pretrained": name})
    backbone.source = source
    return backbone
