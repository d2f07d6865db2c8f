"""Predicting the labels of rows: on gacc's own BERT where that computes the model, else on `transformers`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.bert.backbone import BertBackbone
from gacc.recipes.backbones.bert.format import BERT
from gacc.recipes.backbones.hf.classifier import HfClassifierBackbone
from gacc.recipes.objectives import SingleLabel
from gacc.recipes.objectives.choice import Choice, chosen
from gacc.recipes.task import TextTask


def classifier(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    run_dir: Path | None = None,
    *,
    init_run: Path | None = None,
    objective: Choice = "single_label",
) -> TextTask:
    objective = chosen(objective, SingleLabel)
    backbone: Backbone = BertBackbone(model, run_dir, init_run=init_run)
    config = {} if backbone.source is None else backbone.source.config
    if config.get("model_type", "bert") != "bert" or BERT.lacks(config) or backbone.keys.adapter:
        backbone = HfClassifierBackbone(model, run_dir, init_run=init_run)
    return TextTask(backbone, objective, objective.corpus(data, backbone))
