"""The `transformers` model that `model.pretrained` names, by default on the objective that it was made for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gacc.recipes.backbones.hf.backbone import HfBackbone
from gacc.recipes.objectives import Causal, Masked
from gacc.recipes.objectives.choice import Choice, chosen
from gacc.recipes.task import TextTask


class HfTask(TextTask):
    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        *,
        init_run: Path | None = None,
        objective: Choice = None,
    ) -> None:
        backbone = HfBackbone(model, run_dir, init_run=init_run)
        objective = chosen(objective, Causal if backbone.style == "causal" else Masked)
        super().__init__(backbone, objective, objective.corpus(data, backbone))
