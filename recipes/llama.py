"""Predicting the next token: on gacc's own Llama where that computes the model, else on the one in `transformers`."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.backbones.llama import config
from gacc.recipes.backbones.llama.backbone import LlamaBackbone
from gacc.recipes.hf import HfTask
from gacc.recipes.hub.library_config import INSTALL_HINT
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.objectives import Causal
from gacc.recipes.objectives.choice import Choice, chosen
from gacc.recipes.task import TextTask

log = logging.getLogger(__name__)


class LlamaTask(TextTask):
    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        tie_embeddings: bool | None = None,
        rope_theta: float | None = None,
        *,
        init_run: Path | None = None,
        objective: Choice = None,
    ) -> None:
        backbone = LlamaBackbone(model, run_dir, tie_embeddings, rope_theta, init_run=init_run)
        objective = chosen(objective, Causal)
        super().__init__(backbone, objective, objective.corpus(data, backbone))


def causal_lm(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    run_dir: Path | None = None,
    tie_embeddings: bool | None = None,
    rope_theta: float | None = None,
    *,
    init_run: Path | None = None,
    objective: Choice = None,
) -> TextTask:
    """A `LlamaTask`, or an `HfTask` if `model.pretrained` has a setting that the native model does not know."""
    source = LlamaBackbone(model, run_dir, tie_embeddings, rope_theta).source
    if source is None or is_native(source, warn=True):
        return LlamaTask(model, data, run_dir, tie_embeddings, rope_theta, init_run=init_run, objective=objective)
    return HfTask(model, data, run_dir, init_run=init_run, objective=objective)


def is_native(source: Pretrained, warn: bool) -> bool:
    """Whether gacc's own Llama computes the model. If it does not, `transformers` must be there."""
    try:
        config.read(source)
    except config.Unsupported as error:
        if find_spec("transformers") is None:
            raise InputError(f"{error.problem}. transformers can train it. {INSTALL_HINT}") from None
        if warn:
            log.warning("%s. It is trained through transformers, as under +recipe=hf.", error.problem)
        return False
    return True
