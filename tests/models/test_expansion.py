from collections import deque

import cv2
import numpy as np
import pytest

from psenet.models import bilinear
from psenet.models.pse.decoding import expand


def label_map(logits, size, min_area):
    instances = expand(logits, size, min_area)
    labels = np.zeros(size, int)
    labels[instances.ys, instances.xs] = instances.labels
    return labels


def breadth_first(logits, size, min_area):
    """The algorithm as published, a pixel at a time."""
    kernels = np.array([cv2.resize(one, size[::-1]) > 0 for one in logits])
    kernels &= kernels[0]
    labels = cv2.connectedComponents(kernels[-1].astype(np.uint8), connectivity=4)[1]
    labels[np.bincount(labels.ravel())[labels] < min_area] = 0
    visited = np.argwhere(labels).tolist()
    for kernel in kernels[-2::-1]:
        queue, visited = deque(visited), []
        while queue:
            y, x = queue.popleft()
            visited.append((y, x))
            for to in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                if 0 <= to[0] < size[0] and 0 <= to[1] < size[1] and kernel[to] and not labels[to]:
                    labels[to] = labels[y, x]
                    queue.append(to)
    return labels


def agreement(found, wanted):
    """The share of labelled pixels on which two maps agree, up to renumbering."""
    assert len(np.unique(found)) == len(np.unique(wanted))
    same = sum(np.bincount(found[wanted == label])[1:].max() for label in np.unique(wanted[wanted > 0]))
    return same / np.count_nonzero(found | wanted)


@pytest.mark.shared
@pytest.mark.parametrize("photograph", range(5))
def test_expansion_agrees_with_the_original(shared, photograph):
    original = np.load(shared / "reference/expansion.npz")
    logits, wanted = original[f"logits_{photograph}"].astype(np.float32), original[f"labels_{photograph}"]
    assert agreement(label_map(logits, wanted.shape, 16), wanted) >= 0.995


@pytest.mark.parametrize("seed", range(20))
def test_expansion_is_a_breadth_first_search(seed):
    """On blobs that touch each other and the border, with kernels that are not quite nested."""
    rng = np.random.default_rng(seed)
    maps, min_area = rng.integers(2, 8), rng.choice([0, 5, 16])
    blobs = cv2.resize(rng.standard_normal((7, 9)), (24, 18), interpolation=cv2.INTER_CUBIC)
    levels = np.linspace(-0.4, 0.7, maps)[:, None, None]
    logits = (blobs - levels + rng.normal(0, 0.15, (maps, 18, 24))).astype(np.float32)
    size = (72, 96) if seed % 2 else (70, 93)
    assert np.array_equal(label_map(logits, size, min_area), breadth_first(logits, size, min_area))


def test_touching_words_part_where_their_kernels_say():
    logits = np.full((3, 1, 20), -1, np.float32)
    logits[0] = 1
    logits[1, 0, :14] = logits[1, 0, 16:] = 1
    logits[2, 0, :2] = logits[2, 0, 18:] = 1
    assert label_map(logits, (1, 20), 1).tolist() == [[1] * 15 + [2] * 5]


@pytest.mark.parametrize(("min_area", "instances"), [(4, 1), (4.5, 0)])
def test_a_seed_needs_min_area_pixels(min_area, instances):
    logits = np.ones((2, 6, 6), np.float32)
    logits[1] = -1
    logits[1, 2:4, 2:4] = 1
    assert np.count_nonzero(label_map(logits, (6, 6), min_area)) == 36 * instances


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("share", [0.05, 1])
def test_sampling_gives_the_values_of_a_full_resize(seed, share):
    rng = np.random.default_rng(seed)
    maps = rng.standard_normal((2, *rng.integers(1, 9, 2)), dtype=np.float32)
    size = tuple(rng.integers(20, 60, 2).tolist())
    ys, xs = rng.integers(0, size, (int(share * np.prod(size)), 2)).T
    wanted = [cv2.resize(one, size[::-1])[ys, xs] for one in maps]
    np.testing.assert_allclose(bilinear.sample(maps, size, ys, xs), wanted, atol=1e-5)
