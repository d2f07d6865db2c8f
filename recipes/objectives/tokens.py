"""What the objectives that predict tokens share."""

from torch import Tensor

from gacc.launcher.task import Batch
from gacc.ops.projected_loss import IGNORED
from gacc.recipes.backbones.outputs import Outputs
from gacc.recipes.objectives.objective import Objective


class TokenObjective(Objective):
    """The cross-entropy of the batch's `labels`, with a term for each."""

    perplexity = True
    replayable = True
    accuracy_name = "accuracy"

    def count(self, batch: Batch) -> int:
        labels = batch["labels"]
        if "lengths" in batch and "predict_indices" not in batch:  # Packed documents, whose last tokens have no label.
            return int((labels != IGNORED).sum())
        return labels.numel()

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return outputs.cross_entropy(batch["labels"])

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {self.accuracy_name: (outputs.argmax() == batch["labels"]).sum()}
