"""The sums behind precision, recall and hmean."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Counts:
    """Add them over images, or field by field over ranks, and divide only at the end."""

    images: int = 0
    #: Words that are not ignored.
    ground_truth: int = 0
    #: Detections that do not lie on an ignored word.
    detections: int = 0
    #: What the matches are worth. The IoU protocol gives both 1 a match; DetEval gives part credit for splits.
    recall_credit: float = 0.0
    precision_credit: float = 0.0

    def __add__(self, other: "Counts") -> "Counts":
        # Credits are multiples of a fifth. Rounding makes their sum the same in any order, so for any rank count.
        return Counts(*(round(ours + theirs, 6) for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def precision(self) -> float:
        return self.precision_credit / self.detections if self.detections else 0.0

    @property
    def recall(self) -> float:
        return self.recall_credit / self.ground_truth if self.ground_truth else 0.0

    @property
    def hmean(self) -> float:
        total = self.precision + self.recall
        return 2 * self.precision * self.recall / total if total else 0.0

    def summary(self) -> dict[str, float]:
        return {"precision": self.precision, "recall": self.recall, "hmean": self.hmean, "images": self.images}
