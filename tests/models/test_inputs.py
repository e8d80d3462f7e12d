import numpy as np
import paddle
import pytest

from psenet.models.preprocess import normalise, resize_for_test, to_input
from psenet.models.pse.loss.dense import unpack_masks


@pytest.mark.parametrize(
    ("size", "short_size", "wanted"),
    [((720, 1280), 736, (736, 1312)), ((1280, 720), 736, (1312, 736)), ((1, 3), 100, (128, 320))],
)
def test_short_side_is_scaled_and_both_stretch_to_multiples_of_32(size, short_size, wanted):
    resized = resize_for_test(np.zeros((*size, 3), np.uint8), short_size)
    assert (resized.shape, resized.dtype) == ((*wanted, 3), np.uint8)


def test_training_and_testing_share_imagenet_normalisation():
    images = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
    wanted = ((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    batch = normalise(paddle.to_tensor(images)).numpy()
    assert batch.dtype == to_input(images[0]).dtype == np.float32
    np.testing.assert_allclose(batch, wanted, atol=1e-5)
    np.testing.assert_allclose(to_input(images[0]), wanted[:1], atol=1e-5)


@pytest.mark.parametrize("maps", [2, 7, 8, 32])
def test_masks_unpack_from_any_number_of_planes(maps):
    planes = np.random.default_rng(maps).integers(0, 2, (2, maps + 1, 5, 7), np.uint8)
    training, targets = unpack_masks(paddle.to_tensor(np.packbits(planes, axis=1, bitorder="little")), maps)
    assert np.array_equal(training, planes[:, :1])
    assert np.array_equal(targets, planes[:, 1:])
