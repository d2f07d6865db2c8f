"""What is learnt. An objective collates samples, counts the loss terms, and computes the loss and the metrics."""

from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.objectives.causal import Causal
from gacc.recipes.objectives.chat import Chat
from gacc.recipes.objectives.classify import MultiLabel, Regression, SingleLabel
from gacc.recipes.objectives.masked import Masked
from gacc.recipes.objectives.objective import Context, Objective

__all__ = ["Causal", "Chat", "Context", "Masked", "MultiLabel", "Objective", "Outputs", "Regression", "SingleLabel"]
