"""What is learnt. An objective collates samples, counts the loss terms, and computes the loss and the metrics."""

from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.objectives.causal import Causal
from gacc.recipes.objectives.chat import Chat
from gacc.recipes.objectives.classify import MultiLabel, Regression, SingleLabel
from gacc.recipes.objectives.distill import DistillChat, DistillText
from gacc.recipes.objectives.kto import Kto
from gacc.recipes.objectives.masked import Masked
from gacc.recipes.objectives.objective import Context, Objective
from gacc.recipes.objectives.pairwise import Dpo, Orpo, Pairwise, SimPo

__all__ = [
    "Causal",
    "Chat",
    "Context",
    "DistillChat",
    "DistillText",
    "Dpo",
    "Kto",
    "Masked",
    "MultiLabel",
    "Objective",
    "Orpo",
    "Outputs",
    "Pairwise",
    "Regression",
    "SimPo",
    "SingleLabel",
]
