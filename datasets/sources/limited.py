"""A section's `limit`."""

import hashlib
from dataclasses import dataclass

from psenet.datasets.records import Record, Records


@dataclass(frozen=True)
class FirstRecords:
    """The first `count` of some longer `Records`."""

    records: Records
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Record:
        return self.records[range(self.count)[index]]

    def name(self, index: int) -> str:
        return self.records.name(range(self.count)[index])

    def describe(self) -> str:
        return f"the first {self.count:,} of {self.records.describe()}"

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.records.fingerprint()}[:{self.count}]".encode()).hexdigest()
