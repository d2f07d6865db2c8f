"""A chat objective in which every reply weighs the same, however long it is."""

from gacc.recipes.objectives import Chat


class EqualReplies(Chat):
    """The loss is the mean over the replies of each reply's mean cross-entropy."""

    def extra_fields(self, batch):
        replies = batch["replies"]  # For each label, the number of its reply.
        reply_lengths = replies.bincount()
        return {"weights": 1 / reply_lengths[replies]}

    def count(self, batch):
        return int(batch["replies"].max()) + 1

    def loss(self, outputs, batch):
        return -(batch["weights"] * outputs.log_probs(batch["labels"])).sum()

    def metrics(self, outputs, batch):
        is_right = outputs.argmax() == batch["labels"]
        return {"accuracy": (batch["weights"] * is_right).sum()}
