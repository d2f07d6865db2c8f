"""`data.mix`: each source is a corpus of its own, with the run's tokenizer."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

from gacc.launcher.data import mix
from gacc.recipes.data import cache
from gacc.recipes.data.checks import check_kinds
from gacc.recipes.data.formats.rows import Advance, Document
from gacc.recipes.data.holdout import selection as held_out
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.text.corpus import Corpus
from gacc.recipes.settings import sections


class MixedCorpus(Corpus):
    """The corpus of a mix. Its own files are only those of `data.eval_path`."""

    single: ClassVar[type[Corpus]] = Corpus
    """The class of one source."""

    @cached_property
    def weights(self) -> dict[str, float]:
        """The weights of the sources that are trained on, in order of name."""
        return {name: source.weight for name, source in sorted((self.data.mix or {}).items()) if source.weight}

    @cached_property
    def parts(self) -> dict[str, Corpus]:
        self.rules  # noqa: B018  (The parts then have it, and the tokenizer.)
        return {name: self._part(name) for name in sorted(self.data.mix or ())}

    def _part(self, name: str) -> Corpus:
        """A corpus that shares all that this one has worked out, and reads one source."""
        assert self.data.mix is not None
        part, own = object.__new__(self.single), self.data.mix[name].model_dump(exclude={"weight"}, exclude_none=True)
        vars(part).update(vars(self), _section=f"data.mix.{name}", _whole_mix=self, _sources={}, _stores={})
        part.data = self.data.model_copy(update={"mix": None, "eval_path": None} | own)
        return part

    def samples(self, split: Split) -> Sequence[Any]:
        """In evaluation the overall scores are those of `data.eval_path`, or else weighted as in training."""
        sources = {}
        if split == "train":
            for name, weight in self.weights.items():
                part = self.parts[name]
                sources[name] = mix.Source(part.samples(split), weight, part.fingerprint(), part.amount())
            return mix.Mix(sources)
        if self.data.eval_path:
            sources[""] = mix.Source(super().samples(split))
        for name, part in self.parts.items():
            if samples := part.samples(split):
                sources[name] = mix.Source(samples, 0 if self.data.eval_path else self.weights.get(name, 0))
        return mix.Mix(sources) if any(source.weight for source in sources.values()) else ()

    def fingerprint(self) -> str:
        return cache.digest([self.parts[name].fingerprint() for name in self.weights])[:16]

    def eval_fingerprint(self) -> str:
        if self.data.eval_path:
            return super().eval_fingerprint()
        return cache.digest([self.parts[name].eval_fingerprint() for name in self.weights])[:16]

    def frequency_loss(self) -> None:
        return None

    def _contents(self) -> dict[str, str]:
        idle = [name for name in self.parts if name not in self.weights]
        only = f"; {', '.join(idle)} only for evaluation" if idle else ""
        return {"text": f"a mix of {', '.join(self.weights)}{only}", **self._files_read()}

    @cached_property
    def _marks(self) -> held_out.Marks:
        return held_out.joined(part._choice for part in self.parts.values())

    def _inputs(self) -> list[tuple[Corpus, Split]]:
        own = [each for each in super()._inputs() if each[1] == "eval"]
        return own + [each for part in self.parts.values() for each in part._inputs()]

    def _check_kinds(self) -> None:
        super()._check_kinds()
        for part in self.parts.values():
            check_kinds(sections(self.data)[part._section], part._kinds(), part._section)

    def _training_text(self) -> Source:
        return _Joined([self._part(name)._training_text() for name in self.weights])


class _Joined:
    """Several sources, one after another."""

    name = "data.mix"

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.size = sum(source.size for source in sources)
        self.digest = cache.digest([source.digest for source in sources])

    def describe(self) -> dict[str, str]:
        return {}

    def documents(self, advance: Advance) -> Iterator[Document]:
        for source in self._sources:
            yield from source.documents(advance)
