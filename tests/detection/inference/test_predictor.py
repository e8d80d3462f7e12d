import threading

import numpy as np
import paddle
import pytest

from psenet.configs.schema import TestConfig
from psenet.detection.inference.predictor import Predictor
from psenet.detection.inference.runtimes import EagerNetwork
from tests.models.test_network import assert_close, build, scatter_statistics


def bright_is_text(inputs):
    return np.repeat(inputs[:, :1, ::4, ::4] * 9, 7, axis=1)


def page(words):
    image = np.zeros((64, 256, 3), np.uint8)
    for word in range(words):
        image[16:48, 32 * word + 8 : 32 * word + 24] = 255
    return image


PREDICTOR = Predictor(bright_is_text, 64, TestConfig())


def many(images):
    return PREDICTOR.each(images, lambda logits: logits.decode(PREDICTOR.config))


@pytest.mark.parametrize("count", [0, 1, 5])
def test_each_gives_each_images_own_result_in_order(count):
    results = list(many(map(page, range(count))))
    assert [len(found) for found in results] == list(range(count))
    for words, found in enumerate(results):
        assert np.array_equal([one.polygon for one in found], [one.polygon for one in PREDICTOR(page(words))])


def test_each_reads_only_a_little_ahead_and_leaves_no_thread():
    threads, counts = threading.active_count(), iter(range(100))
    results = many(page(1) for _ in counts)
    next(results)
    results.close()
    assert next(counts) == 3
    assert threading.active_count() == threads


def test_each_raises_an_error_in_its_images_turn():
    def images():
        yield from (page(1), page(2))
        raise OSError("the third image")

    results = many(images())
    assert [len(next(results)), len(next(results))] == [1, 2]
    with pytest.raises(OSError, match="the third image"):
        next(results)


@pytest.mark.parametrize("backbone", ["tiny", "resnet18"])
def test_an_eager_network_gives_the_models_logits_and_leaves_it_as_it_was(backbone):
    model = build(backbone)
    scatter_statistics(model)
    before = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    network = EagerNetwork(model, "cpu")
    assert model.training
    assert all(np.array_equal(tensor, before[key]) for key, tensor in model.state_dict().items())
    assert not any(isinstance(layer, paddle.nn.BatchNorm2D) for layer in network._model.sublayers())
    model.eval()
    inputs = paddle.randn([1, 3, 64, 96])
    assert_close(network(inputs.numpy()), model(inputs))
