"""Records made of other records: a section's `limit`, `holdout`, `weigh_by_words`, `min_epoch_size` and `sources`."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.records import Entry, Instance, Record, Records
from psenet.errors import DataError
from psenet.system.logs import counted
from psenet.system.outages import raise_if_outage


class Selection(Records):
    """Some of `records`, at rising `indices`. `wording` goes before their description, and `tag` into the digest."""

    def __init__(self, records: Records, indices: NDArray[np.integer], wording: str, tag: str) -> None:
        self._records, self._indices, self._wording, self._tag = records, indices, wording, tag
        self.format, self.problems, self.stored = records.format, records.problems, records.stored

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Record:
        return self._records[int(self._indices[index])]

    def entry(self, index: int) -> Entry:
        return self._records.entry(int(self._indices[index]))

    def name(self, index: int) -> str:
        return self._records.name(int(self._indices[index]))

    def instances(self, index: int) -> tuple[Instance, ...]:
        return self._records.instances(int(self._indices[index]))

    def image_file(self, index: int) -> Path | None:
        return self._records.image_file(int(self._indices[index]))

    def describe(self) -> str:
        return f"{self._wording} {self._records.describe()}"

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self._records.fingerprint()}{self._tag}".encode()).hexdigest()

    def weights(self) -> tuple[tuple[int, float], ...]:
        lengths, weights = zip(*self._records.weights(), strict=True)
        counts = np.diff(np.searchsorted(self._indices, np.cumsum(lengths)), prepend=0).tolist()
        return tuple((count, weight) for count, weight in zip(counts, weights, strict=True) if count)

    def real(self) -> NDArray[np.bool_]:
        return self._records.real()[self._indices]

    def unchecked(self) -> NDArray[np.bool_]:
        return self._records.unchecked()[self._indices]

    def twins(self) -> Mapping[int, str]:
        twins = self._records.twins()
        positions = np.flatnonzero(np.isin(self._indices, list(twins))).tolist()
        return {position: twins[int(self._indices[position])] for position in positions}

    def revision(self) -> str:
        return self._records.revision()

    def drawn_on(self, photographs: Records) -> Records:
        return Selection(self._records.drawn_on(photographs), self._indices, self._wording, self._tag)


def first(records: Records, limit: int | None) -> Records:
    if limit is None or limit >= len(records):
        return records
    return Selection(records, np.arange(limit), f"the first {limit:,} of", f"[:{limit}]")


def with_backdrops(records: Records) -> Records:
    """Has the generated signs among `records` drawn on the real images among them, and on no others."""
    real = records.real()
    return records if real.all() else records.drawn_on(Selection(records, np.flatnonzero(real), "the real ones of", ""))


def hold_out(records: Records, share: float, seed: int) -> tuple[Records, Records]:
    """The records to train on, and those to validate on. Each side gets at least one.

    Those whose names hash lowest are held out, so adding images moves only the few at the boundary. Made-up records
    are held out only where there are no real ones. Unchecked ones are held out only where none is checked, even if that
    leaves fewer than the share: they would judge a model by a model's guesses. The twins of held-out images are on
    neither side.
    """
    candidates = records.real_indices()
    if len(candidates) < 2:
        raise DataError(f"data.train.holdout is {share}, but there is only one image. Add images, or set it to 0.")
    count = min(max(round(share * len(candidates)), 1), len(candidates) - 1)
    checked = candidates[~records.unchecked()[candidates]]
    if len(checked):
        candidates = checked
        count = min(count, len(checked))
    hashes = np.fromiter((_hash(seed, records.name(index)) for index in candidates.tolist()), np.uint64)
    held = np.zeros(len(records), bool)
    held[candidates[np.argsort(hashes, kind="stable")[:count]]] = True
    choice = f"{count} by name and {seed}"
    validation = Selection(records, np.flatnonzero(held), f"{count:,} held out of", f" only {choice}")
    rest = np.flatnonzero(~held)
    kept = np.setdiff1d(rest, _twins_among(records, validation))
    if not len(kept):
        kept = rest
    wording = f"{len(kept):,} of"
    if len(kept) < len(rest):
        wording = f"{len(kept):,} (and not on {len(rest) - len(kept):,} with the same bytes as a held-out image) of"
    return Selection(records, kept, wording, f" without {choice}"), validation


def unseen(records: Records, train: Records) -> Records:
    """`records` without the twins of training images. If that leaves none, the user must have meant those."""
    kept = np.setdiff1d(np.arange(len(records)), _twins_among(records, train))
    if len(kept) in (0, len(records)):
        return records
    wording = f"{len(kept):,} (and not on {len(records) - len(kept):,} with the same bytes as a training image) of"
    return Selection(records, kept, wording, f" only {kept.tolist()}")


def _twins_among(records: Records, others: Records) -> list[int]:
    digests = set(others.twins().values())
    return [index for index, digest in records.twins().items() if digest in digests]


def _hash(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode(errors="surrogateescape")).digest()[:8], "little")


class ByWords(Selection):
    """All of `records`, of which those with many words appear several times an epoch.

    A small crop shows a word or two. With each image once, the words of crowded ones, which are the hard ones to
    tell apart, would hardly be seen. Generated images and sources of a weight under 1 stay as they are.
    """

    _POWER, _MOST_TIMES = 0.8, 16

    def __init__(self, records: Records) -> None:
        super().__init__(records, np.arange(len(records)), "", "")
        runs: list[tuple[int, float]] = []
        start, real = 0, records.real()
        for length, weight in records.weights():
            if weight >= 1 and length and real[start]:
                times = self._times(range(start, start + length))
                runs += [(len(list(same)), weight * count) for count, same in groupby(times)]
            else:
                runs.append((length, weight))
            start += length
        self._weights = tuple(runs)

    def _times(self, indices: range) -> list[int]:
        """The sparsest quarter of the images appear once."""
        words = np.array([self._words(index) for index in indices])
        times = (words / max(np.percentile(words, 25), 1)) ** self._POWER
        return times.round().clip(1, self._MOST_TIMES).astype(int).tolist()

    def _words(self, index: int) -> int:
        try:
            return sum(not word.ignore for word in self.instances(index))
        except DataError as error:  # loading the record reports it, or skips it
            raise_if_outage(error)
            return 0

    def describe(self) -> str:
        return self._records.describe()

    def weights(self) -> tuple[tuple[int, float], ...]:
        return self._weights


class Repeated(Selection):
    """All of `records`, weighted up so that an epoch has at least `samples` of them."""

    def __init__(self, records: Records, samples: int) -> None:
        super().__init__(records, np.arange(len(records)), "", "")
        self._times = math.ceil(samples / sum(length * weight for length, weight in records.weights()))

    def describe(self) -> str:
        return self._records.describe() + f", {self._times:,} times an epoch" * (self._times > 1)

    def weights(self) -> tuple[tuple[int, float], ...]:
        return tuple((length, weight * self._times) for length, weight in self._records.weights())


class Mix(Records):
    """Several sources one after another, each with its weight, and perhaps a `short_size` of its own."""

    def __init__(self, parts: Sequence[tuple[Records, float]], short_sizes: Sequence[int | None]) -> None:
        self._parts, self._short_sizes = parts, short_sizes
        self._starts = [0, *accumulate(len(records) for records, _ in parts)]
        self.format = "+".join(dict.fromkeys(records.format for records, _ in parts))
        self.problems = [problem for records, _ in parts for problem in records.problems]
        self.stored = all(records.stored for records, _ in parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def entry(self, index: int) -> Entry:
        part, position = self._find(index)
        entry = self._parts[part][0].entry(position)
        return replace(entry, short_size=self._short_sizes[part] or entry.short_size)

    def name(self, index: int) -> str:
        part, position = self._find(index)
        return self._parts[part][0].name(position)

    def instances(self, index: int) -> tuple[Instance, ...]:
        part, position = self._find(index)
        return self._parts[part][0].instances(position)

    def image_file(self, index: int) -> Path | None:
        part, position = self._find(index)
        return self._parts[part][0].image_file(position)

    def describe(self) -> str:
        parts = (f"{part.describe()}{f', with weight {weight:g}' * (weight != 1)}" for part, weight in self._parts)
        return f"{counted(len(self), 'image')} from several sources: {'; '.join(parts)}"

    def fingerprint(self) -> str:
        return hashlib.sha256(" ".join(records.fingerprint() for records, _ in self._parts).encode()).hexdigest()

    def weights(self) -> tuple[tuple[int, float], ...]:
        return tuple((len(records), weight) for records, weight in self._parts if len(records))

    def real(self) -> NDArray[np.bool_]:
        return np.concatenate([records.real() for records, _ in self._parts])

    def unchecked(self) -> NDArray[np.bool_]:
        return np.concatenate([records.unchecked() for records, _ in self._parts])

    def twins(self) -> Mapping[int, str]:
        parts = zip(self._starts, self._parts, strict=False)
        return {start + index: digest for start, (records, _) in parts for index, digest in records.twins().items()}

    def revision(self) -> str:
        return "".join(records.revision() for records, _ in self._parts)

    def drawn_on(self, photographs: Records) -> Records:
        return Mix([(records.drawn_on(photographs), weight) for records, weight in self._parts], self._short_sizes)

    def _find(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]
