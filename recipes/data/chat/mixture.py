"""`data.mix` for conversations."""

from typing import cast

from gacc.recipes.data.chat.corpus import ChatCorpus
from gacc.recipes.data.text.mixture import MixedCorpus


class MixedChats(MixedCorpus, ChatCorpus):
    single = ChatCorpus

    def workload(self) -> tuple[int, float] | None:
        if "parts" not in vars(self):
            return None
        stores = [(self.parts[name]._store("train"), weight) for name, weight in self.weights.items()]
        squares, trained, tokens = (
            sum(weight * own.facts[fact] / own.documents for own, weight in stores)
            for fact in ("squares", "trained", "tokens")
        )
        return int(squares / tokens), trained / tokens

    def _example(self) -> str:
        return cast(ChatCorpus, self.parts[next(iter(self.weights))])._example()
