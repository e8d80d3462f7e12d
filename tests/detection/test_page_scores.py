from psenet.datasets.records import Instance
from psenet.datasets.scoring import Counts
from psenet.detection.page_scores import score_text
from psenet.models.postprocess import Detection
from tests.blots import box


def test_a_hit_needs_the_box_and_the_text_but_not_its_case_spaces_or_width():
    labelled = ["TOTAL DUE", "合计(元)", "9.00", "", "lost"]
    read = ["Total  due", "合计\uff08元\uff09", "9.80", "unlabelled"]
    labels = [Instance(box(0, 20 * row, 60, 12), text=text) for row, text in enumerate(labelled)]
    found = [Detection(box(0, 20 * row, 60, 12), 1.0, text=text) for row, text in enumerate(read)]
    found.append(Detection(box(200, 80, 60, 12), 1.0, text="lost"))
    assert score_text(found, labels) == Counts(1, ground_truth=4, detections=4, recall_credit=2, precision_credit=2)
