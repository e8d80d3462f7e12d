"""The rows that time one part of psenet against the same part of its rivals."""

import math
from collections.abc import Iterator

from benchmarks.speed.contest import Contender, Results, alternate
from benchmarks.speed.environments import paddleocr_python
from benchmarks.speed.report import Row
from benchmarks.speed.settings import Settings

_STEP_SIZES = {"cpu": {"batch_size": 2, "crop": 256}, "gpu": {"batch_size": 4, "crop": 736}}


def samples(settings: Settings) -> Iterator[Row]:
    ours, plain, paddleocr, recycling = alternate(
        settings,
        3,
        Contender("samples.ours", tuned=False),  # loader workers are not set up as ranks
        Contender("samples.baseline", tuned=False),
        Contender("paddleocr.sample", tuned=False, python=paddleocr_python()),
        Contender("samples.baseline"),
    )
    yield _faster("sample", "One augmented sample with targets, 736 crop", "ms", ours, plain, 8)
    yield _faster("sample_paddleocr", "The same", "ms", ours, paddleocr, 15, "PaddleOCR, 640 crop")
    yield _faster("sample_same_allocator", "The same", "ms", ours, recycling, None, "baseline that keeps freed memory")
    yield Row("sample_bytes", "Sent to the trainer for it", "MB", ours["bytes"], "limit", [3e6], 1)


def steps(settings: Settings) -> Iterator[Row]:
    size = _STEP_SIZES[settings.device]
    ours, plain, shipped = alternate(
        settings,
        2 if settings.device == "cpu" else 30,
        Contender("training.our_step", size),
        Contender("training.baseline_step", size),
        Contender("training.baseline_step", size, tuned=False),
    )
    work = "One Adam step, ResNet-50, {batch_size} x {crop}², same threads and environment".format(**size)
    yield _faster("step", work, "s", ours, plain, 1.25)
    yield _faster("step_shipped", "The same, each as shipped", "s", ours, shipped, 3)
    leaner = min(plain["memory"][-1], shipped["memory"][-1])  # our allocator's settings must not count against it
    yield Row("step_memory", "Its peak memory", "MB", ours["memory"][-1:], "baseline", [leaner], 1.25)


def loss(settings: Settings) -> Iterator[Row]:
    ours, plain = alternate(settings, 5, Contender("training.our_loss"), Contender("training.baseline_loss"))
    yield _faster("loss", "Loss and its gradient, 736²", "ms", ours, plain, 3)


def decoding(settings: Settings) -> Iterator[Row]:
    ours, plain, paddleocr = _decode(settings, {}, with_paddleocr=True)
    yield _faster("decode", "Decoding 736x1312 maps of ICDAR 2015", "ms", ours, plain, 5)
    yield _faster("decode_paddleocr", "The same", "ms", ours, paddleocr, None, "PaddleOCR")


def pages(settings: Settings) -> Iterator[Row]:
    ours, plain, paddleocr = _decode(settings, {"words": 600}, with_paddleocr=True)
    yield _faster("decode_page", "Decoding a page of 600 words", "ms", ours, plain, 50)
    yield _faster("decode_page_paddleocr", "The same", "ms", ours, paddleocr, None, "PaddleOCR")
    ours, plain = _decode(settings, {"words": 600, "touching": True}, with_paddleocr=False)
    yield _faster("decode_touching", "The same, with every word touching the next", "ms", ours, plain, None)


def linearity(settings: Settings) -> Iterator[Row]:
    few, many = (
        [seconds / results["boxes"][0] for seconds in results["seconds"]]
        for results in alternate(settings, 5, *(Contender("decoding.ours", {"words": words}) for words in (60, 6000)))
    )
    yield Row("decode_linearity", "Decoding one word of 6,000", "µs", many, "one of 60", few)


def prediction(settings: Settings) -> Iterator[Row]:
    contenders = Contender("prediction.ours"), Contender("prediction.baseline")
    ours, plain = _with_equal_boxes(
        alternate(settings, 1 if settings.device == "cpu" else 3, *contenders, warm_up=False)
    )
    yield _faster("predict", "Image to polygons, ResNet-50, 736x1312", "s", ours, plain, 1.4)


def saves(settings: Settings) -> Iterator[Row]:
    contenders = Contender("training.our_save", _STEP_SIZES[settings.device]), Contender("training.baseline_save")
    ours, plain = alternate(settings, 2, *contenders)
    yield _faster("save", "Training stands still for a ResNet-50 save", "ms", ours, plain, 4, "`paddle.save`")
    work = "The step that the write overlaps"
    yield Row("save_overlap", work, "s", ours["step_overlapped"], "a step alone", ours["step_alone"])


def _decode(settings: Settings, scene: dict[str, int], *, with_paddleocr: bool) -> list[Results]:
    contenders = [Contender("decoding.ours", scene), Contender("decoding.baseline", scene)]
    if with_paddleocr:
        contenders.append(Contender("paddleocr.decode", scene, python=paddleocr_python()))
    return _with_equal_boxes(alternate(settings, 2, *contenders))


def _with_equal_boxes(results: list[Results]) -> list[Results]:
    boxes = [one["boxes"][0] for one in results]
    if not math.isclose(min(boxes), max(boxes), rel_tol=0.02):
        raise SystemExit(f"The contenders found {boxes} boxes on average, so their times cannot be compared.")
    return results


def _faster(
    key: str, work: str, unit: str, ours: Results, theirs: Results, target: float | None, rival: str = "baseline"
) -> Row:
    return Row(key, work, unit, ours["seconds"], rival, theirs["seconds"], target)
