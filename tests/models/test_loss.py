import cv2
import numpy as np
import paddle
import pytest

from psenet.configs.schema import HeadConfig
from psenet.configs.schema.model import KernelLossConfig, TextLossConfig
from psenet.models.pse.loss import dense, pse_loss, sparse
from psenet.models.pse.loss.presence import presence_loss

FORMS = pytest.mark.parametrize("form", [dense, sparse], ids=["dense", "sparse"])


def batch(seed, maps=7, size=(32, 48), stride=4):
    """Logits, and boolean bit planes for: some text, mostly text, no text, and text that is all ignored."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal((4, maps, -(-size[0] // stride), -(-size[1] // stride)), dtype=np.float32)
    depth = rng.random((4, 1, *size))
    targets = depth < np.reshape([0.1, 0.6, 0, 0.2], (4, 1, 1, 1)) * np.linspace(1, 0.3, maps)[:, None, None]
    training = rng.random(depth.shape) < 0.9
    training[3] &= ~targets[3, :1]
    return logits, np.concatenate([training, targets], axis=1)


def pack(planes):
    return paddle.to_tensor(np.packbits(planes, axis=1, bitorder="little"))


def by_definition(logits, planes):
    """One sample's Dice losses and IoUs, with a full sort."""
    scores = [cv2.resize(one, planes.shape[:0:-1]).astype(float) for one in logits]
    training, text = planes[:2]
    k = min(3 * (text & training).sum(), (~text).sum())
    mined = ((scores[0] >= np.sort(scores[0][~text])[-k]) | text) & training if k else training

    def dice(score, target, mask):
        p, t = mask / (1 + np.exp(-score)), target * mask
        return 1 - 2 * (p * t).sum() / ((p * p).sum() + t.sum() + 0.002)

    def iou(score, target, mask):
        pairs = [((score > 0)[mask] == side, target[mask] == side) for side in (True, False)]
        return np.mean([(a & b).sum() / max((a | b).sum(), 1) for a, b in pairs])

    masks = [mined] + [text & training] * (len(logits) - 1)
    ious = [iou(scores[0], text, training), iou(scores[-1], planes[-1], text & training)]
    return list(map(dice, scores, planes[1:], masks)), ious


@FORMS
@pytest.mark.parametrize("maps", [2, 7, 9])
def test_losses_and_ious_follow_the_definition(form, maps):
    # Upsampling repeats the border. With these seeds no such tie, which rounding breaks, is at the mining threshold.
    logits, planes = batch(maps + 1, maps)
    found = form.dice_and_iou(paddle.to_tensor(logits), pack(planes))
    for values, wanted in zip(found, zip(*map(by_definition, logits, planes), strict=True), strict=True):
        np.testing.assert_allclose(values.numpy(), wanted, atol=1e-5)


@FORMS
def test_background_that_ties_with_the_threshold_is_kept(form):
    logits, planes = batch(0)
    logits[:] = 0
    dice, _ = form.dice_and_iou(paddle.to_tensor(logits), pack(planes))
    np.testing.assert_allclose(dice.numpy()[0], by_definition(logits[0], planes[0])[0], atol=1e-5)


@pytest.mark.parametrize("stride", [2, 4])
@pytest.mark.parametrize("seed", range(4))
def test_handwritten_gradient_matches_autograd(seed, stride):
    logits, planes = batch(seed, maps=3 + 2 * seed, size=(4 + 12 * seed, 40), stride=stride)
    upstream = paddle.to_tensor(np.random.default_rng(seed).random(logits.shape[:2], dtype=np.float32))

    def gradient(form):
        x = paddle.to_tensor(logits, stop_gradient=False)
        form.dice_and_iou(x, pack(planes))[0].backward(upstream)
        return x.grad.numpy()

    wanted = gradient(dense)
    np.testing.assert_allclose(gradient(sparse), wanted, atol=1e-4 * np.abs(wanted).max())


@FORMS
def test_a_nan_logit_spoils_only_its_own_sample(form):
    logits, planes = batch(0)
    logits[0, 0, 2, 2] = logits[2, 3, 1, 1] = np.nan  # sample 2 has no text, so this one is masked out
    dice, _ = form.dice_and_iou(paddle.to_tensor(logits), pack(planes))
    assert np.isnan(dice.numpy()).any(axis=1).tolist() == [True, False, True, False]


@FORMS
@pytest.mark.filterwarnings("error")
def test_confident_logits_do_not_overflow(form):
    logits, planes = batch(0)
    x = paddle.to_tensor(logits * 1e4, stop_gradient=False)
    form.dice_and_iou(x, pack(planes))[0].sum().backward()
    assert np.isfinite(x.grad.numpy()).all()


@pytest.mark.parametrize("size", [(32, 48), (30, 45)])
def test_losses_are_weighted_for_each_sample_and_ious_carry_no_gradient(size):
    logits, planes = batch(1, size=size)
    config = HeadConfig(loss_text=TextLossConfig(loss_weight=2), loss_kernel=KernelLossConfig(loss_weight=5))
    losses = pse_loss(paddle.to_tensor(logits, stop_gradient=False), pack(planes), config)

    dice, ious = map(np.array, zip(*map(by_definition, logits, planes), strict=True))
    wanted = [2 * dice[:, 0], 5 * dice[:, 1:].mean(axis=1), *ious.T]
    np.testing.assert_allclose([value.numpy() for value in losses], wanted, atol=1e-4)
    assert [value.stop_gradient for value in losses] == [False, False, True, True]
    assert {value.dtype for value in losses} == {paddle.float32}


def two_words(distance):
    """Bit planes for two maps: two 40x20 words side by side, whose 30x10 kernels are `distance` apart."""
    planes = np.zeros((1, 3, 64, 160), bool)
    planes[:, 0] = True
    for left in (20, 50 + distance):
        planes[:, 1, 20:40, left - 5 : left + 35] = planes[:, 2, 25:35, left : left + 30] = True
    return planes


@FORMS
@pytest.mark.parametrize(
    ("distance", "ignored", "gap"), [(14, False, 140), (24, False, 240), (25, False, 0), (14, True, 0)]
)
def test_the_gap_loss_counts_the_pixels_between_near_kernels(form, distance, ignored, gap):
    planes = two_words(distance)
    planes[:, 0, :, 45:] = not ignored
    loss = form.gap_loss(paddle.full([1, 2, 16, 40], 2.0), pack(planes))
    assert loss.item() == pytest.approx(np.log1p(np.exp(2)) * gap / (2 * 40 * 20 + gap), rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_both_forms_of_the_gap_loss_agree_in_value_and_gradient(seed):
    logits, planes = batch(seed, maps=2 + 3 * seed, size=(48, 64))
    planes[:, -1] &= np.random.default_rng(seed).random(planes[:, -1].shape) < 0.2

    def outcome(form):
        x = paddle.to_tensor(logits, stop_gradient=False)
        loss = form.gap_loss(x, pack(planes))
        loss.backward(paddle.to_tensor([1.0, 2.0, 3.0, 4.0]))
        return loss.numpy(), x.grad.numpy()

    for found, wanted in zip(outcome(sparse), outcome(dense), strict=True):
        assert wanted.any()
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


def test_the_gap_weight_adds_to_the_kernels_loss():
    logits, masks = paddle.zeros([1, 2, 16, 40]), pack(two_words(14))
    plain, weighted = (pse_loss(logits, masks, HeadConfig(loss_kernel=KernelLossConfig(gap_weight=w))) for w in (0, 3))
    assert (weighted.kernels - plain.kernels).item() == pytest.approx(3 * np.log(2) * 140 / 1740, rel=1e-4)


def presence_slopes(planes):
    """Of the text map at stride 2, where it says nothing."""
    logits = paddle.to_tensor(np.zeros((1, 2, 32, 96), np.float32), stop_gradient=False)
    presence_loss(logits, pack(planes[None])).sum().backward()
    assert not logits.grad[:, 1].numpy().any()
    return logits.grad[0, 0].numpy()


def test_presence_counts_a_lone_digit_like_a_piece_of_a_heading_and_leaves_edges_alone():
    planes = np.zeros((3, 64, 192), bool)
    planes[0] = planes[1, 20:34, 10:18] = planes[2, 24:30, 12:16] = True
    planes[1, 10:50, 100:132] = planes[2, 24:36, 110:122] = True
    slopes = presence_slopes(planes)
    digit, heading = slopes[12:15, 6:8], slopes[12:18, 55:61]
    assert digit.sum() == pytest.approx(heading.sum())
    assert digit.max() < 0 < slopes[0, 0]
    assert not slopes[3:12, 48:68].any()


def test_presence_teaches_from_a_crop_without_text_but_not_from_what_is_ignored():
    planes = np.zeros((3, 64, 192), bool)
    planes[0, :, :96] = True
    slopes = presence_slopes(planes)
    assert (slopes[:, :48] > 0).all()
    assert not slopes[:, 48:].any()


def test_the_presence_weight_adds_to_the_texts_loss():
    logits, masks = paddle.zeros([1, 2, 16, 40]), pack(two_words(14))
    plain, weighted = (pse_loss(logits, masks, HeadConfig(loss_text=TextLossConfig(presence_weight=w))) for w in (0, 3))
    assert (weighted.text - plain.text).item() == pytest.approx(3 * presence_loss(logits, masks).item(), rel=1e-4)
