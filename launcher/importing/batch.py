"""The global batch size, from the sizes that another trainer's files give."""

import math

from gacc.launcher.errors import InputError
from gacc.launcher.importing.recipe import Recipe
from gacc.launcher.importing.settings import Settings

_MICRO = "micro"
_STEPS = "steps"
_ON_ONE_GPU = "on one GPU"
_TOTAL = "total"
_MEANINGS = {
    "per_device_train_batch_size": _MICRO,
    "train_micro_batch_size_per_gpu": _MICRO,
    "micro_batch_size": _MICRO,
    "gradient_accumulation_steps": _STEPS,
    "batch_size": _ON_ONE_GPU,
    "train_batch_size": _TOTAL,
    "global_batch_size": _TOTAL,
}
_SPLITTING_A_SAMPLE = ("parallel.tensor", "parallel.context", "pipeline.stages")


class Batch:
    def __init__(self, gpus: int | None) -> None:
        self.gpus = gpus
        """The GPUs of the other trainer's run, if they are known."""
        self.replicas: int | None = None
        """The GPUs with different samples, if the file says that."""
        self.assumed_gpus: int | None = None
        """The GPUs that `write` counted with, if it had to assume a number."""
        self.default_micro = 1
        self._sizes: dict[str, int] = {}
        self._sources: dict[str, str] = {}

    def read(self, settings: Settings, *keys: str) -> None:
        """Takes the sizes that these keys give, which must agree with those that are known already."""
        for key in keys:
            size = None if settings.get(key) == "auto" else settings.count(key)
            if size is None:
                continue
            meaning = _MEANINGS[key]
            source = f"{settings.name(key)}: {size} in {settings.path}"
            if self._sizes.setdefault(meaning, size) != size:
                raise _disagree(self._sources[meaning], source)
            self._sources.setdefault(meaning, source)

    def write(self, recipe: Recipe) -> None:
        if recipe.base is None and not self._sizes.keys() & {_MICRO, _TOTAL}:
            recipe.set("accumulation.steps", self._sizes.get(_STEPS))
            return
        replicas = self._replicas(recipe)
        size = self._size(replicas)
        recipe.set("batch.size", size)
        micro = self._sizes.get(_MICRO, self.default_micro)
        if _TOTAL in self._sizes:
            recipe.batch = "the global batch size that the config gives"
        else:
            assert replicas is not None
            recipe.batch = f"micro-batch {micro} x accumulation {size // micro // replicas} x {replicas} GPU(s)"
        if recipe.base in (None, "hf"):
            recipe.set("accumulation.micro_batch", self._sizes.get(_MICRO))
        else:  # What a micro-batch could hold there. Short conversations then need fewer of them.
            recipe.set("accumulation.micro_tokens", micro * recipe.values["data.seq_len"])

    def _replicas(self, recipe: Recipe) -> int | None:
        """The GPUs with different samples. With no word of them or of a total, the fewest that the layout allows."""
        sharing = math.prod(recipe.values.get(key, 1) for key in _SPLITTING_A_SAMPLE)
        if self.gpus is not None:
            if self.gpus % sharing:
                raise InputError(f"The config puts each sample on {sharing} GPUs, which does not divide {self.gpus}.")
            return int(self.gpus // sharing)
        if self.replicas or _TOTAL in self._sizes:
            return self.replicas
        fewest: int = recipe.values.get("parallel.expert", 1)
        self.assumed_gpus = fewest * sharing
        return fewest

    def _size(self, replicas: int | None) -> int:
        sizes = self._sizes
        factors = [meaning for meaning in (_MICRO, _STEPS) if meaning in sizes]
        on_one_gpu = sizes.get(_MICRO, self.default_micro) * sizes.get(_STEPS, 1)
        is_known = len(factors) == 2
        product = " x ".join(self._sources[meaning] for meaning in factors)
        if _ON_ONE_GPU in sizes:
            if not _fits(on_one_gpu, sizes[_ON_ONE_GPU], is_known):
                raise _disagree(product, self._sources[_ON_ONE_GPU])
            on_one_gpu = sizes[_ON_ONE_GPU]
            product = self._sources[_ON_ONE_GPU]
            is_known = True
        size = on_one_gpu * (replicas or 1)
        if _TOTAL not in sizes:
            return size
        if product and not _fits(size, sizes[_TOTAL], is_known and replicas is not None):
            raise _disagree(f"{product} x {replicas or 'any number of'} GPU(s)", self._sources[_TOTAL])
        return sizes[_TOTAL]


def _fits(product: int, size: int, has_every_factor: bool) -> bool:
    return product == size if has_every_factor else size % product == 0


def _disagree(first: str, second: str) -> InputError:
    return InputError(f"Two batch sizes disagree: {first}, and {second}. Correct or remove one of them.")
