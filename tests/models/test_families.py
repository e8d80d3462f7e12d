import subprocess
import sys

import numpy as np
import paddle
import pytest

import psenet
from psenet.models.families import family_of
from psenet.models.pse.loss import pse_loss
from tests.runs import ROOT

WITHOUT_PADDLE = """
import sys, numpy as np, psenet
from psenet.models.families import family_of
config = psenet.load_config("quickstart")
family, word = family_of(config.model), np.array([[8, 8], [56, 8], [56, 24], [8, 24]])
assert family.targets([word], [False], word, (32, 64), config.data.train).any()
assert len(family.decode(np.full((3, 8, 16), 9.0), (32, 64), (32, 64), config.test_cfg)) == 1
assert "paddle" not in sys.modules
"""


def test_targets_and_decoding_need_no_paddle():
    subprocess.run([sys.executable, "-c", WITHOUT_PADDLE], check=True, cwd=ROOT)


@pytest.mark.parametrize("maps", [3, 8])
def test_the_loss_is_the_batchs_mean_and_fills_the_log_line(maps):
    config = psenet.load_config("quickstart", {"model.detection_head.num_classes": maps})
    family, train = family_of(config.model), config.data.train
    whole = np.array([[0, 0], [64, 0], [64, 32], [0, 32]])
    targets = np.stack([family.targets([whole // cut], [False], whole, (32, 64), train) for cut in (2, 3)])
    assert targets[0].nbytes == family.target_bytes(train) * 32 * 64

    logits, masks = family.build(config.model)(paddle.randn([2, 3, 32, 64])), paddle.to_tensor(targets)
    means = {key: value.item() for key, value in family.loss(logits, masks, config.model).items()}
    assert list(means) == ["loss", "loss_text", "loss_kernel", "iou_text", "iou_kernel"]
    each = [value.numpy().mean() for value in pse_loss(logits, masks, config.model.detection_head)]
    assert list(means.values()) == pytest.approx([each[0] + each[1], *each])
    assert family.log_format.format(**means).startswith(f"Loss(text/kernel): {means['loss_text']:.3f}/")
