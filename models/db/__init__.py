"""DBNet (Liao et al., 2020): one map of shrunken words, whose outlines are pushed out again.

In training a second map learns where to cut the first, and a steep sigmoid of their difference stands in for the cut.
That sharpens the first map, so that prediction can do with it alone and one fixed threshold.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from psenet.configs.schema import ModelConfig, TestConfig, TrainData
from psenet.models.db.decoding import decode
from psenet.models.db.targets import KERNEL, TEXT, TRAINING, draw_targets
from psenet.models.postprocess import Detection, Size

if TYPE_CHECKING:
    import paddle


class DB:
    """The `Family` of `model.type = "DBNet"`."""

    log_format = (
        "Loss(kernel/threshold/binary): {loss_kernel:.3f}/{loss_threshold:.3f}/{loss_binary:.3f}"
        " | IoU(kernel): {iou_kernel:.3f}"
    )
    tuned_key = "unclip_ratio"
    without_seeds = "Train for longer."
    wrongly_sized = "Change test_cfg.unclip_ratio, which `psenet evaluate --sweep` tunes."

    def stride(self, config: ModelConfig) -> int:
        return 1

    def build(self, config: ModelConfig) -> "paddle.nn.Layer":
        from psenet.models.db.network import DBNet

        return DBNet(config)

    def targets(
        self,
        polygons: Sequence[np.ndarray],
        ignore: Sequence[bool],
        footprint: np.ndarray,
        shape: Size,
        train: TrainData,
    ) -> np.ndarray:
        return draw_targets(polygons, ignore, footprint, shape, train.min_scale, train.min_text_size)

    def target_bytes(self, train: TrainData) -> int:
        return 2

    def regions(self, targets: np.ndarray, train: TrainData) -> np.ndarray:
        return np.array([targets[0] & bit != 0 for bit in (TRAINING, TEXT, KERNEL)], np.uint8)

    def loss(
        self, logits: Sequence["paddle.Tensor"], targets: "paddle.Tensor", config: ModelConfig
    ) -> dict[str, "paddle.Tensor"]:
        from psenet.models.db.loss import db_loss

        return db_loss(logits, targets, config.detection_head)

    def text_threshold(self, config: TestConfig) -> float:
        return config.pixel_score

    def decode(self, logits: np.ndarray, input_size: Size, image_size: Size, config: TestConfig) -> list[Detection]:
        return decode(logits[0], image_size, config)

    def db_map(self, logits: "paddle.Tensor", size: "paddle.Tensor", config: TestConfig) -> "paddle.Tensor":
        from psenet.models.paddleocr import sigmoid

        return sigmoid(logits)

    def db_settings(self, config: TestConfig) -> dict[str, float]:
        return {"thresh": config.pixel_score, "unclip_ratio": config.unclip_ratio}
