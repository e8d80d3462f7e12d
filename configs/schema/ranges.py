"""Numeric types that carry their allowed range, which the loader enforces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class Range:
    wording: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("of 0 or more", lambda value: value >= 0)]
PositiveInt = Annotated[int, Range("of 1 or more", lambda value: value >= 1)]
Pixels = Annotated[int, Range("from 32 to 16384", lambda value: 32 <= value <= 16384)]
MapCount = Annotated[int, Range("from 2 to 32", lambda value: 2 <= value <= 32)]
Seed = Annotated[int, Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)]
NonNegative = Annotated[float, Range("of 0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Range("above 0", lambda value: value > 0)]
Fraction = Annotated[float, Range("from 0 to 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, Range("from 0 to below 1", lambda value: 0 <= value < 1)]
