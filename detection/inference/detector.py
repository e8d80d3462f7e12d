"""The way into a trained model from another program, which it leaves as it found it."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from psenet.configs.loader import ConfigLike, Overrides
from psenet.datasets.images import from_pillow
from psenet.detection.inference.documents import DEFAULT_DPI, Document, Picture, check_dpi, open_document
from psenet.detection.inference.loading import Model, load_model
from psenet.detection.inference.pages import TOO_SMALL, Page, to_page, with_square_pixels
from psenet.detection.inference.predictor import Network, Predictor, ShortSize, check_short_size
from psenet.detection.inference.recognition import Recogniser
from psenet.errors import ConfigError, DataError
from psenet.launcher.runtime.environment import use_threads
from psenet.models.postprocess import Detection

_log = logging.getLogger(__name__)

ImageLike = str | os.PathLike[str] | bytes | np.ndarray

#: Paddle's device belongs to the whole process, and its predictors take one caller at a time.
_PADDLE_LOCK = threading.RLock()


class Detector:
    """Finds the text in images. Threads may share one. Errors are those of `psenet.errors`.

    `model` is "builtin", a run folder, an export folder, or a .pdparams file with its `config`. `short_size` is the
    length that an image's short side is scaled to, "native" or "auto"; the default is the model's own.
    `device` is "auto", "cpu" or "gpu". `overrides` change the config: `{"test_cfg.min_score": 0.9}`.
    With `text`, RapidOCR reads each word, line and page, which needs the extra `text`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        short_size: ShortSize | None = None,
        device: str = "auto",
        config: ConfigLike | None = None,
        overrides: Overrides = (),
        text: bool = False,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ConfigError(f"model is {model!r:.80}. Give the path of a run, an export or a .pdparams file.")
        if short_size is not None:
            check_short_size(short_size, "short_size")
        loaded = load_model(_path(model), config=config, overrides=overrides)
        network = _open_as_guest(loaded, device)
        self._predictor = Predictor.of(network, short_size or loaded.short_size, loaded.config)
        self._recogniser = Recogniser(loaded.place(device, None).threads) if text else None

    def __call__(self, image: ImageLike) -> list[Detection]:
        """The words of a file, of a file's bytes, or of a uint8 (height, width, 3) RGB array, in reading order."""
        with _open(image, DEFAULT_DPI) as document:
            if document.pages > 1:
                raise DataError(f"{document.name} has {document.pages:,} pages. Read them with Detector.pages().")
            picture = document.read(1)
        return self._page(document.name, 1, picture).words

    def pages(self, document: ImageLike, *, dpi: float = DEFAULT_DPI) -> Iterator[Page]:
        """Each page of a PDF or a TIFF with its words, one at a time. Any other image is one page.

        A PDF is drawn at `dpi`. Pages that cannot be read are left out, and a `DataError` names them at the end.
        """
        check_dpi(dpi, "dpi")
        problems = []
        with _open(document, dpi) as opened:
            for number in range(1, opened.pages + 1):
                try:
                    picture = opened.read(number)
                except DataError as error:
                    problems.append(str(error))
                else:
                    yield self._page(opened.name, number, picture)
        if problems:
            raise DataError("\n".join(problems))

    def _page(self, name: str, number: int, picture: Picture) -> Page:
        page = to_page(number, picture, self._predictor.logits(with_square_pixels(picture)), self._predictor.config)
        if page.is_incomplete:
            _log.warning(f"{name}, page {number}: {TOO_SMALL}")
        return self._recogniser.read(page) if self._recogniser else page


def _path(path: str | os.PathLike[str]) -> Path:
    """A path that cannot be expanded stays as it is, and is then reported as missing."""
    given = Path(os.fsdecode(path))
    with contextlib.suppress(RuntimeError, ValueError):
        return given.expanduser()
    return given


def _open(image: ImageLike, dpi: float) -> contextlib.AbstractContextManager[Document]:
    if isinstance(image, str | os.PathLike):
        return open_document(_path(image), dpi=dpi)
    if isinstance(image, bytes | bytearray | memoryview):
        return open_document(bytes(image), dpi=dpi)
    return contextlib.nullcontext(_Array(_pixels(image)))


class _Array(Document):
    name = "The image"

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = pixels

    def read(self, number: int) -> Picture:
        return Picture(self._pixels)


def _pixels(image: object) -> np.ndarray:
    found = f"a {type(image).__name__}"
    if hasattr(image, "__array_interface__"):
        pixels = from_pillow(image) if isinstance(image, Image.Image) else np.asarray(image)
        if pixels.dtype == np.uint8 and pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,)):
            return np.ascontiguousarray(pixels if pixels.ndim == 3 else np.dstack([pixels] * 3))
        found = f"{pixels.dtype} of shape {pixels.shape}"
    raise DataError(f"The image is {found}. Give a path, a file's bytes, or uint8 RGB of shape (height, width, 3).")


def _open_as_guest(model: Model, device: str) -> Network:
    """Unlike `Model.predictor`, this does not take the process for its own."""
    host_has_paddle = "paddle" in sys.modules
    placement = model.place(device, None)
    if not model.runtime.needs_paddle:
        return model.runtime.open(placement)
    import paddle

    if not host_has_paddle:  # else the threads are the host's choice
        use_threads(placement.threads)
    chosen = paddle.get_device() if paddle.get_device().startswith(placement.device) else placement.device
    with _paddle_on(chosen):
        placement.accelerator.check()
        state = paddle.get_rng_state()  # new layers draw their first weights, which would divert a seeded program
        try:
            network = model.runtime.open(placement)
        finally:
            paddle.set_rng_state(state)
    return _paddle_on(chosen)(network)


@contextlib.contextmanager
def _paddle_on(device: str) -> Iterator[None]:
    from psenet.system.tensors import on_device

    with _PADDLE_LOCK, on_device(device):
        yield
