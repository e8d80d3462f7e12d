import numpy as np
import pytest

from psenet.models.ops.cpu import graph, library


class WithDirtyMemory:
    """NumPy, but new memory holds NaN, and so no result of an earlier call."""

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, size, dtype):
        return np.full(size, 0xFF, dtype)


@pytest.fixture(autouse=True)
def _small_graphs_on_dirty_memory(monkeypatch):
    monkeypatch.setattr(graph, "LEAST_VALUES_FOR_EACH", 0)
    monkeypatch.setattr(library, "np", WithDirtyMemory())
