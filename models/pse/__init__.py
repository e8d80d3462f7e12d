"""PSENet: a text map and ever smaller kernels, from which words grow by progressive scale expansion."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from psenet.configs.schema import ModelConfig, TestConfig, TrainData
from psenet.models import layout
from psenet.models.postprocess import Detection, Size
from psenet.models.pse.decoding import decode
from psenet.models.pse.targets import draw_targets

if TYPE_CHECKING:
    import paddle


class PSE:
    """The `Family` of `model.type = "PSENet"`."""

    log_format = (
        "Loss(text/kernel): {loss_text:.3f}/{loss_kernel:.3f} | IoU(text/kernel): {iou_text:.3f}/{iou_kernel:.3f}"
    )
    tuned_key = "min_area"
    without_seeds = (
        "Kernels are learned after the text, so train for longer. "
        "For small text, raise short_size, or lower test_cfg.kernel_num if it is over 2."
    )
    wrongly_sized = "Fine-tune on labels that are drawn this way."

    def stride(self, config: ModelConfig) -> int:
        return config.detection_head.stride

    def build(self, config: ModelConfig) -> "paddle.nn.Layer":
        from psenet.models.pse.network import PSENet

        return PSENet(config)

    def targets(
        self,
        polygons: Sequence[np.ndarray],
        ignore: Sequence[bool],
        footprint: np.ndarray,
        shape: Size,
        train: TrainData,
    ) -> np.ndarray:
        return draw_targets(polygons, ignore, footprint, shape, train.kernel_num, train.min_scale)

    def target_bytes(self, train: TrainData) -> int:
        return train.kernel_num // 8 + 1

    def regions(self, targets: np.ndarray, train: TrainData) -> np.ndarray:
        return np.unpackbits(targets, axis=0, count=train.kernel_num + 1, bitorder="little")

    def loss(
        self, logits: "paddle.Tensor", targets: "paddle.Tensor", config: ModelConfig
    ) -> dict[str, "paddle.Tensor"]:
        from psenet.models.layout.loss import up_loss
        from psenet.models.pse.loss import pse_loss

        head, others = config.detection_head, {}
        if head.layout is True:
            own = lines = pse_loss(logits[:, layout.LINES], targets[:, -2:-1], head)
            others["loss_up"] = up_loss(logits[:, layout.UP], targets[:, -1:]).mean()
            if layout.has_own_maps(config):
                own = pse_loss(logits[:, : -layout.MAPS], targets[:, : -layout.TARGET_BYTES], head)
                others["loss_lines"] = (lines.text + lines.kernels).mean()
        else:
            own = pse_loss(logits, targets, head)
        text, kernel, iou_text, iou_kernel = (each.mean() for each in own)
        return {
            "loss": sum(others.values(), text + kernel),
            "loss_text": text,
            "loss_kernel": kernel,
            **others,
            "iou_text": iou_text,
            "iou_kernel": iou_kernel,
        }

    def text_threshold(self, config: TestConfig) -> float:
        return 0.5

    def decode(self, logits: np.ndarray, input_size: Size, image_size: Size, config: TestConfig) -> list[Detection]:
        return decode(logits, input_size, image_size, config)

    def db_map(self, logits: "paddle.Tensor", size: "paddle.Tensor", config: TestConfig) -> "paddle.Tensor":
        from psenet.models.pse.db_map import db_map

        return db_map(logits, size, config)

    def db_settings(self, config: TestConfig) -> dict[str, float]:
        # Just under the least that a word's pixel can have, which is one half of its seed's probability.
        return {"thresh": min(0.2, 0.4 * config.seed_score), "unclip_ratio": 0.0}
