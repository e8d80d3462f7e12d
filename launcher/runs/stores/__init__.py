"""Where a run lives: in a folder, or in a bucket. All other code works in a local folder, which a `Store` provides."""

import os
from pathlib import Path

from psenet.launcher.runs.stores.in_bucket import BucketStore
from psenet.launcher.runs.stores.store import FolderStore, Need, Store, naming_addresses
from psenet.system import copies
from psenet.system.addresses import parse_address

__all__ = ["Need", "Store", "naming_addresses", "store_at"]


def store_at(location: str | os.PathLike[str]) -> Store:
    """`location` is a path, an address, or a path that a store has provided. No server is asked yet."""
    address = parse_address(location) or copies.address_of(Path(location))
    return BucketStore(address) if address else FolderStore(Path(location))
