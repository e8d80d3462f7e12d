"""Says why hmean is near 0: it follows the text through decoding, and names the stage at which it was lost."""

import math
from collections.abc import Sequence

from psenet.configs.schema import TestConfig
from psenet.launcher.detection.evidence import NEAR_ZERO, Evidence
from psenet.launcher.detection.misfit import regular_misfit
from psenet.launcher.detection.tally import Tally

#: A threshold is to blame if lifting it finds this share of the words.
_RECOVERED = 0.2
_FLOODED = 0.6
_SWEEP = "`psenet evaluate --sweep` finds a better value."
_TRAIN = "Train for longer, or check that short_size shows the text at the size that the model was trained on."
_LOOK = "See the labels on their images with `psenet check --draw`."


def explain(tally: Tally, config: TestConfig) -> str | None:
    """None unless hmean is near 0."""
    counts, sample = tally.counts, tally.evidence
    if counts.hmean >= NEAR_ZERO:
        return None
    if not counts.ground_truth and tally.ignored:
        cause = (
            f"all {tally.ignored:,} labels are ignored, so there is nothing to find. Labels are ignored if their "
            "text is ### or their format flags them: give the words any other text."
        )
    elif not counts.ground_truth:
        cause = "the images have no labels, so there is nothing to find. Check the labels with `psenet check`."
    elif not sample:
        cause = f"there are {counts.detections:,} detections for {counts.ground_truth:,} words. {_LOOK}"
    else:
        cause = _no_text(sample) or _dropped(sample, config) or _misplaced(sample)
        cause = f"in the {len(sample)} images examined, {cause}" if len(sample) > 1 else f"in one image, {cause}"
    return f"hmean is near 0: {cause}"


def _no_text(sample: Sequence[Evidence]) -> str | None:
    if any(math.isnan(image.peak) for image in sample):
        return "the network's output is NaN. Use earlier weights, and train with a lower train_cfg.lr."
    if (peak := max(image.peak for image in sample)) <= 0.5:
        return f"no pixel is above the text threshold of 0.5; the highest is {peak:.2f}. {_TRAIN}"
    if (share := sum(image.text_share for image in sample) / len(sample)) > _FLOODED:
        return f"{share:.0%} of all pixels pass for text, as they do early in training. Train for longer."
    if not any(image.seeds for image in sample):
        return (
            "there are text pixels but no seeds: the smallest kernel is empty. Kernels are learned after the "
            "text, so train for longer. For small text, raise short_size or lower test_cfg.kernel_num."
        )
    return None


def _dropped(sample: Sequence[Evidence], config: TestConfig) -> str | None:
    seeds, large = sum(image.seeds for image in sample), sum(image.large_seeds for image in sample)
    kept, best = sum(image.detections for image in sample), max(image.best_score for image in sample)
    by_area = f"test_cfg.min_area={config.min_area:g} drops {seeds - large:,} of {seeds:,} seeds"
    by_score = f"test_cfg.min_score={config.min_score:g} drops {large - kept:,} of {large:,} instances"
    if large and not kept:
        by_score += f" (the best scores {best:.3f})"

    words = sum(image.words for image in sample)
    for lifted, loss in (("min_score", by_score), ("min_area", by_area), ("both", f"{by_area}, and {by_score}")):
        if (recall := sum(image.found_without[lifted] for image in sample) / words) >= _RECOVERED:
            return f"{loss}. Without that, {recall:.0%} of the words would be found. {_SWEEP}"
    if not kept:
        return f"{by_score if large else by_area}, but few of them fit a word anyway. {_TRAIN}"
    return None


def _misplaced(sample: Sequence[Evidence]) -> str:
    detections = sum(image.detections for image in sample)
    if not any(image.counted for image in sample):
        return f"all {detections:,} detections lie on ignored text, where they do not count. {_LOOK}"
    if misfit := regular_misfit(sample):
        return f"{misfit} {_LOOK}"
    return (
        f"the {detections:,} detections miss the {sum(image.words for image in sample):,} words in no regular way. "
        f"The model needs more training on such images, or the labels belong to other images. {_LOOK}"
    )
