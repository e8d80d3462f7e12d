import threading

import numpy as np
import paddle
import pytest

from psenet.configs.schema import BackboneConfig, HeadConfig, ModelConfig, TestConfig
from psenet.launcher.inference.network import EagerNetwork
from psenet.launcher.inference.predictor import Predictor
from psenet.models.network import PSENet


def bright_is_text(inputs):
    return np.repeat(inputs[:, :1, ::4, ::4] * 9, 7, axis=1)


def page(words):
    image = np.zeros((64, 256, 3), np.uint8)
    for word in range(words):
        image[16:48, 32 * word + 8 : 32 * word + 24] = 255
    return image


PREDICTOR = Predictor(bright_is_text, 64, TestConfig())


@pytest.mark.parametrize("count", [0, 1, 5])
def test_many_gives_each_images_own_result_in_order(count):
    results = list(PREDICTOR.many(map(page, range(count))))
    assert [len(found) for found in results] == list(range(count))
    for words, found in enumerate(results):
        assert np.array_equal([one.polygon for one in found], [one.polygon for one in PREDICTOR(page(words))])


def test_many_reads_only_a_little_ahead_and_leaves_no_thread():
    threads, counts = threading.active_count(), iter(range(100))
    results = PREDICTOR.many(page(1) for _ in counts)
    next(results)
    results.close()
    assert next(counts) == 3
    assert threading.active_count() == threads


def test_many_raises_an_error_in_its_images_turn():
    def images():
        yield from (page(1), page(2))
        raise OSError("the third image")

    results = PREDICTOR.many(images())
    assert [len(next(results)), len(next(results))] == [1, 2]
    with pytest.raises(OSError, match="the third image"):
        next(results)


@pytest.mark.parametrize("backbone", ["tiny", "resnet18"])
def test_folded_network_follows_its_weights_however_they_are_written(backbone):
    rng = np.random.default_rng(0)
    config = ModelConfig(
        backbone=BackboneConfig(type=backbone), detection_head=HeadConfig(in_channels=32, hidden_dim=8)
    )
    plain, network = PSENet(config), EagerNetwork(config)
    plain.eval()
    inputs = rng.standard_normal((1, 3, 64, 96), dtype=np.float32)

    def write_in_place(weights):
        for key, tensor in network.tensors().items():
            tensor.set_value(weights[key])

    for write in (network.load, write_in_place, network.load):
        for key, tensor in plain.state_dict().items():
            if tensor.ndim == 1:
                low = 0.5 if key.endswith(("weight", "variance")) else -1.5
                tensor.set_value(rng.uniform(low, 1.5, tensor.shape).astype(np.float32))
        write({key: tensor.numpy() for key, tensor in plain.state_dict().items()})
        wanted = plain(paddle.to_tensor(inputs)).numpy()
        np.testing.assert_allclose(network(inputs), wanted, atol=1e-4 * np.abs(wanted).max())
    assert not any(isinstance(layer, paddle.nn.BatchNorm2D) for layer in network._folded.sublayers())
