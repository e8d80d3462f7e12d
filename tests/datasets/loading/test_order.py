import numpy as np
import pytest

from psenet.datasets.loading.order import SampleOrder


@pytest.mark.parametrize("seed", range(25))
def test_ranks_share_out_the_same_batches_from_any_start(seed):
    rng = np.random.default_rng(seed)
    batch_size = int(rng.integers(1, 12))
    order = SampleOrder(int(rng.integers(batch_size, 60)), batch_size, seed)
    total = 3 * order.steps_per_epoch
    whole = list(order.batches(range(total)))
    ranks, start = int(rng.integers(1, batch_size + 1)), int(rng.integers(total))

    shares = [list(order.batches(range(start, total), rank, ranks)) for rank in range(ranks)]

    assert [[draw for share in batch for draw in share] for batch in zip(*shares, strict=True)] == whole[start:]
    sizes = [len(share[0]) for share in shares]
    assert 1 <= min(sizes) >= max(sizes) - 1
    epoch = [draw.record for batch in whole[: order.steps_per_epoch] for draw in batch]
    assert len(set(epoch)) == len(epoch) == order.records - order.records % batch_size


def test_each_epoch_seed_and_sample_has_its_own_randomness():
    orders = {tuple(SampleOrder(50, 5, seed).epoch(epoch)) for seed in range(4) for epoch in range(4)}
    draws = [draw for batch in SampleOrder(10, 5, 0).batches(range(8)) for draw in batch]
    assert len(orders) == 16
    assert len({draw.generator(seed).random() for draw in draws for seed in range(3)}) == 120
