"""The angles of rotary positions, for each `rope_type` that the native model computes.

A class's fields are that type's keys in `config.json`.
"""

import math
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


class Rope(BaseModel):
    """Frequencies that fall geometrically from 1 towards 1 / `rope_theta` (Su et al., 2021)."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)
    rope_type: ClassVar[str] = "default"

    rope_theta: Annotated[float, Field(gt=1)]

    def table(self, positions: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
        """The cosines and sines [..., head_dim / 2] of `positions`, in fp32.

        They are worked out on the device in each forward, so the model has no buffer to build, move or save.
        """
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device) / head_dim
        frequencies = self.scaled(1.0 / self.rope_theta**exponents)
        angles = positions.unsqueeze(-1).float() * frequencies
        return angles.cos() * self.amplitude(), angles.sin() * self.amplitude()

    def scaled(self, frequencies: Tensor) -> Tensor:
        return frequencies

    def amplitude(self) -> float:
        """The factor on the cosines and sines, and so on the queries and keys."""
        return 1.0

    def reach(self) -> int:
        """The context length that the scaling extends the model to, or 0 if its settings do not say."""
        return 0

    def scaling(self) -> dict[str, Any] | None:
        """The `rope_scaling` of a `config.json`."""
        settings = self.model_dump(exclude={"rope_theta"}, exclude_none=True, exclude_unset=True)
        return {"rope_type": self.rope_type, **settings} if settings else None


class Linear(Rope):
    """Every frequency is divided by `factor` (Chen et al., 2023)."""

    rope_type = "linear"

    factor: Positive

    def scaled(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class _Blended(Rope):
    """Fast frequencies stay, slow ones are divided by `factor`, and those between are a blend of the two."""

    factor: Positive
    original_max_position_embeddings: Annotated[int, Field(ge=1)]

    def blend(self, frequencies: Tensor, kept: Tensor) -> Tensor:
        """`kept` is each frequency's weight on its unscaled value."""
        kept = kept.clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


class Llama3(_Blended):
    """The blend is linear in the number of turns that a frequency makes over the original length."""

    rope_type = "llama3"

    low_freq_factor: Positive
    high_freq_factor: Positive

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor must not be below low_freq_factor")
        return self

    def scaled(self, frequencies: Tensor) -> Tensor:
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        span = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        return self.blend(frequencies, (turns - self.low_freq_factor) / span)


class Yarn(_Blended):
    """The blend is linear in a frequency's index, and queries and keys grow with `factor` (Peng et al., 2023)."""

    rope_type = "yarn"

    attention_factor: Positive | None = None
    beta_fast: NonNegative | None = None
    beta_slow: NonNegative | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    truncate: bool = True

    def scaled(self, frequencies: Tensor) -> Tensor:
        count = len(frequencies)
        # The blend runs between these two indices. As in `transformers`, a beta of 0 means the default.
        first = count * self._share(self.beta_fast or 32)
        last = count * self._share(self.beta_slow or 1)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * count - 1)
        width = last - first if last != first else 1e-3
        indices = torch.arange(count, dtype=torch.float32, device=frequencies.device)
        return self.blend(frequencies, 1 - (indices - first) / width)

    def _share(self, turns: float) -> float:
        """The share of the frequencies that make more than `turns` turns over the original length."""
        return math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)

    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def reach(self) -> int:
        return int(self.factor * self.original_max_position_embeddings)


TYPES: dict[str, type[Rope]] = {kind.rope_type: kind for kind in (Rope, Linear, Llama3, Yarn)}
