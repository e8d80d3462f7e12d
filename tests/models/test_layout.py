"""The targets of the layout's maps, their loss, and how a direction is read from them."""

import math
from dataclasses import replace

import numpy as np
import paddle
import pytest

from psenet.configs.schema import BackboneConfig, HeadConfig, ModelConfig, TrainData
from psenet.datasets.records import Instance, Record
from psenet.detection.samples import make_sample
from psenet.models.layout import ANGLES, labels
from psenet.models.layout.loss import up_loss
from psenet.models.pse import PSE
from tests.blots import box

UP = np.array([0, -1])
HEAD = HeadConfig(in_channels=64, hidden_dim=16, num_classes=2, stride=2, layout=True)
WORDS = ModelConfig(unit="words", backbone=BackboneConfig(type="tiny"), detection_head=HEAD)
LINES = replace(WORDS, unit="lines")
STILL = TrainData(type="TextDataset", short_size=128, img_size=128, kernel_num=2, is_transform=False)


def masks(model, *words, config=STILL, seed=0):
    image = np.zeros((128, 128, 3), np.uint8)
    image[:64] = 255
    return make_sample(Record("a", image, words), config, model, np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(10))
def test_close_words_of_one_height_are_a_line_at_any_slant(seed):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(-0.6, 0.6)
    turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    row = [box(0, 0, 50, 12), box(56, 0, 40, 12), box(102, 0, 60, 12)]
    apart = [box(190, 0, 40, 12), box(0, 15, 50, 12), box(-90, -9, 84, 30)]
    assert labels.neighbours([polygon @ turn for polygon in (*row, *apart)], UP) == [[0, 1, 2], [3], [4], [5]]


def test_labelled_words_are_joined_but_labelled_lines_are_not():
    pair = Instance(box(10, 20, 40, 16)), Instance(box(58, 20, 40, 16))
    word_text, line_text = masks(WORDS, *pair)["masks"][:2, 28, 54] & 2
    assert (word_text, line_text) == (0, 2)
    assert not (masks(LINES, *pair)["masks"][:2, 28, 54] & 2).any()


def test_a_model_of_lines_gets_generated_words_as_lines_even_without_the_layout():
    plain = replace(LINES, detection_head=replace(HEAD, layout=False))
    pair = Instance(box(10, 20, 30, 16), text_line=4), Instance(box(70, 20, 40, 16), text_line=4)
    assert masks(plain, *pair)["masks"][:, 28, 54].tolist() == [0b111]


@pytest.mark.parametrize("seed", range(8))
def test_up_turns_with_the_sample(seed):
    turning = replace(STILL, is_transform=True, scale=0, aspect=0, rotate=0, quarter_turns=0.75, flip=True)
    sample = masks(WORDS, Instance(box(30, 56, 68, 16)), config=turning, seed=seed)
    radians = (int(sample["masks"][-1, 64, 64]) - 1) / ANGLES * math.tau
    x, y = (64 + 40 * np.array([math.cos(radians), math.sin(radians)])).astype(int)
    assert sample["image"][y, x].min() > 128 > sample["image"][128 - y, 128 - x].max()


def test_a_label_that_may_be_a_column_or_a_lone_letter_teaches_no_direction():
    assert not masks(WORDS, Instance(box(10, 10, 16, 80)), Instance(box(60, 10, 16, 16)))["masks"][-1].any()


def test_the_loss_of_up_counts_only_at_words():
    angles = np.zeros((1, 1, 8, 8), np.uint8)
    angles[..., :4] = 1  # to the right
    up = np.zeros((1, 2, 4, 4), np.float32)
    up[0, 0] = [1, 1, -5, -5]
    right, wrong = (float(up_loss(paddle.to_tensor(maps), paddle.to_tensor(angles)).sum()) for maps in (up, -up))
    assert right == 0 < wrong


def test_a_model_of_lines_is_a_part_of_one_of_words():
    images = paddle.randn([2, 3, 64, 64])
    of_words, of_lines = PSE().build(WORDS), PSE().build(LINES)
    of_lines.set_state_dict({key: of_words.state_dict()[key] for key in of_lines.state_dict()})
    np.testing.assert_allclose(of_lines(images).numpy(), of_words(images).numpy()[:, 2:], atol=1e-5)
    targets = paddle.to_tensor(masks(LINES, Instance(box(10, 20, 90, 16)))["masks"][None])
    losses = PSE().loss(of_lines(paddle.randn([1, 3, 128, 128])), targets, LINES)
    assert float(losses["loss"]) == pytest.approx(sum(float(losses[f"loss_{key}"]) for key in ("text", "kernel", "up")))
