"""gacc's own GPT-2, predicting the next token."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gacc.recipes.backbones.gpt.backbone import GptBackbone
from gacc.recipes.objectives import Causal
from gacc.recipes.objectives.choice import Choice, chosen
from gacc.recipes.task import TextTask


class GptTask(TextTask):
    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        bias: bool | None = None,
        *,
        init_run: Path | None = None,
        objective: Choice = None,
    ) -> None:
        backbone = GptBackbone(model, run_dir, bias, init_run=init_run)
        if backbone.source is not None and backbone.source.adapter is not None:
            raise backbone.source.adapter.error("gacc's own GPT has other layers than peft's. Use +recipe=hf.")
        objective = chosen(objective, Causal)
        super().__init__(backbone, objective, objective.corpus(data, backbone))
