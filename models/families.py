"""What differs between kinds of detector. Only `build`, `loss` and `db_map` import Paddle."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from psenet.configs.schema import ModelConfig, TestConfig, TrainData
from psenet.models.db import DB
from psenet.models.postprocess import Detection, Size
from psenet.models.pse import PSE

if TYPE_CHECKING:
    import paddle


class Family(Protocol):
    """A head with its targets, loss and decoding. It holds no state, and can be pickled."""

    #: The end of a log line, as a `str.format` template over the keys of `loss`.
    log_format: str
    #: The key of `test_cfg` that a sweep tunes together with `min_score`.
    tuned_key: str
    #: What to advise if there are text pixels but no words to be had, and if words come out too large or too small.
    without_seeds: str
    wrongly_sized: str

    def stride(self, config: ModelConfig) -> int:
        """The side of a logit in the input's pixels: 1, 2 or 4."""

    def build(self, config: ModelConfig) -> "paddle.nn.Layer":
        """Plain layers, with fresh weights that follow from `paddle.seed`. The backbone is their `backbone`.

        They map normalised float32 (N, 3, H, W) to logits (N, maps, ceil(H / stride), ceil(W / stride)).
        In training mode they return whatever `loss` takes.
        """

    def targets(
        self,
        polygons: Sequence[np.ndarray],
        ignore: Sequence[bool],
        footprint: np.ndarray,
        shape: Size,
        train: TrainData,
    ) -> np.ndarray:
        """One sample's targets (planes, *shape). Polygons and the image's `footprint` are (points, 2) as x, y."""

    def target_bytes(self, train: TrainData) -> int:
        """What `targets` takes for each pixel."""

    def regions(self, targets: np.ndarray, train: TrainData) -> np.ndarray:
        """To draw one sample's targets: zeros and ones (n, H, W) of the training mask, the text and its kernels."""

    def loss(self, logits: Any, targets: "paddle.Tensor", config: ModelConfig) -> dict[str, "paddle.Tensor"]:
        """Means over the batch. The first, `loss`, is the one to minimise."""

    def text_threshold(self, config: TestConfig) -> float:
        """The probability in map 0 above which `decode` takes a pixel for text."""

    def decode(self, logits: np.ndarray, input_size: Size, image_size: Size, config: TestConfig) -> list[Detection]:
        """The words in one image's logits (maps, h, w). The network saw the image resized to `input_size`."""

    def db_map(self, logits: "paddle.Tensor", size: "paddle.Tensor", config: TestConfig) -> "paddle.Tensor":
        """For PaddleOCR: probabilities (N, 1, H, W). Each piece stands for a word, and its mean for the score.

        `size` holds the input's H and W, as int32.
        """

    def db_settings(self, config: TestConfig) -> dict[str, float]:
        """PaddleOCR's `thresh`, above which those pieces lie, and its `unclip_ratio`, which pushes them out."""


#: By `model.type`.
FAMILIES: dict[str, Family] = {"PSENet": PSE(), "DBNet": DB()}


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[config.type]
