"""gacc's own BERT, as a masked language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gacc.recipes.backbones.bert.backbone import BertBackbone
from gacc.recipes.objectives import Masked
from gacc.recipes.objectives.choice import Choice, chosen
from gacc.recipes.task import TextTask


class BertTask(TextTask):
    def __init__(
        self,
        model: Mapping[str, Any],
        data: Mapping[str, Any],
        run_dir: Path | None = None,
        *,
        init_run: Path | None = None,
        objective: Choice = None,
    ) -> None:
        backbone = BertBackbone(model, run_dir, init_run=init_run)
        if backbone.source is not None and backbone.source.adapter is not None:
            raise backbone.source.adapter.error("gacc's own BERT has other layers than peft's. Use +recipe=hf.")
        objective = chosen(objective, Masked)
        super().__init__(backbone, objective, objective.corpus(data, backbone))
