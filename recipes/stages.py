"""The last stage of a `TextTask`'s pipeline."""

from typing import cast

from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.recipes.backbones.stage import Stage
from gacc.recipes.objectives.objective import HasMetrics, Objective, Scores, ScoresReplies


class LastStage(nn.Module):
    """A backbone's last stage with the objective after it. The launcher calls only the methods that the task offers."""

    objective: Objective

    def __init__(self, stage: Stage, objective: Objective) -> None:
        super().__init__()
        self.stage = stage
        # Past Module.__setattr__: an objective that is itself a module is no part of the model.
        object.__setattr__(self, "objective", objective)

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return self.objective.loss(self.stage.outputs(hidden, batch), batch)

    def run_routers(self, hidden: Tensor | None, batch: Batch) -> None:
        self.stage.outputs(hidden, batch)

    def metrics(self, hidden: Tensor | None, batch: Batch) -> dict[str, Tensor]:
        return cast(HasMetrics, self.objective).metrics(self.stage.outputs(hidden, batch), batch)

    def predict(self, hidden: Tensor | None, batch: Batch) -> dict[str, Tensor]:
        return cast(Scores, self.objective).predict(self.stage.outputs(hidden, batch), batch)

    def log_probs(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return cast(ScoresReplies, self.objective).log_probs(self.stage.outputs(hidden, batch), batch)

    def next_tokens(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        return self.stage.outputs(hidden, batch).argmax()
