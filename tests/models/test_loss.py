import cv2
import numpy as np
import paddle
import pytest

from psenet.configs.schema import HeadConfig
from psenet.configs.schema.model import KernelLossConfig, TextLossConfig
from psenet.models.loss import dense, pse_loss, sparse

FORMS = pytest.mark.parametrize("form", [dense, sparse], ids=["dense", "sparse"])


def batch(seed, maps=7, size=(32, 48)):
    """Logits, and boolean bit planes for: some text, mostly text, no text, and text that is all ignored."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal((4, maps, -(-size[0] // 4), -(-size[1] // 4)), dtype=np.float32)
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
    logits, planes = batch(maps, maps)
    found = form.dice_and_iou(paddle.to_tensor(logits), pack(planes))
    for values, wanted in zip(found, zip(*map(by_definition, logits, planes), strict=True), strict=True):
        np.testing.assert_allclose(values.numpy(), wanted, atol=1e-5)


@FORMS
def test_background_that_ties_with_the_threshold_is_kept(form):
    logits, planes = batch(0)
    logits[:] = 0
    dice, _ = form.dice_and_iou(paddle.to_tensor(logits), pack(planes))
    np.testing.assert_allclose(dice.numpy()[0], by_definition(logits[0], planes[0])[0], atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_handwritten_gradient_matches_autograd(seed):
    logits, planes = batch(seed, maps=3 + 2 * seed, size=(4 + 12 * seed, 40))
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
