"""Precision, recall and hmean of detections against labels, with no model and no images."""

from psenet.datasets.result_files import format_result
from psenet.datasets.scoring.protocols import PROTOCOLS, Counts, score_image
from psenet.datasets.scoring.results import ResultScores, score_results

__all__ = ["PROTOCOLS", "Counts", "ResultScores", "format_result", "score_image", "score_results"]
