import json
import re
import weakref
from dataclasses import replace

import pytest

from psenet.datasets.scoring import Counts
from psenet.detection.sweep import Thresholds, best_setting, edge_notice, grid_around
from psenet.detection.tally import Tally, tally_share
from psenet.errors import LoaderError
from tests.blots import Pages, blot_predictor, box


def first_line_as_one(words):
    return [box(*words[0][0], *(words[1][2] - words[0][0])), *words[2:]]


@pytest.mark.parametrize("relabel", [first_line_as_one, lambda words: [word + 50 for word in words]])
def test_any_number_of_ranks_gives_the_same_tally(relabel):
    predictor, pages, sweep = blot_predictor(protocol="deteval"), Pages(7, relabel), [Thresholds(0.5, 4)]
    alone = tally_share(predictor, pages, sweep=sweep)
    assert alone.counts.images == 7
    assert alone.evidence or alone.counts.recall_credit < alone.counts.precision_credit
    for ranks in (2, 3, 9):
        shares = [tally_share(predictor, pages, rank=rank, ranks=ranks, sweep=sweep) for rank in range(ranks)]
        assert sum((Tally.from_json(json.loads(json.dumps(share.to_json()))) for share in shares), Tally()) == alone


def test_only_a_few_images_and_a_bounded_sample_are_held():
    images, held = [], []

    def observe(index, record, polygons, matching):
        images.append(weakref.ref(record.image))
        held.append(sum(image() is not None for image in images))

    tally = tally_share(blot_predictor(min_score=1), Pages(70), observers=[observe])
    assert len(held) == 70
    assert max(held) <= 3
    assert 0 < len(tally.evidence) <= 32


def test_it_stops_when_told_to():
    assert tally_share(blot_predictor(), Pages(), go_on=lambda index: index < 2).counts.images == 2


def test_a_failing_data_set_names_its_image():
    with pytest.raises(LoaderError, match=r"(?s)Loading page0\.png failed.*ZeroDivisionError"):
        tally_share(blot_predictor(), Pages(relabel=lambda words: 1 / 0))


def test_a_sweep_runs_the_network_once_and_equals_plain_evaluations():
    runs = []
    predictor = blot_predictor(lambda logits: runs.append(1) or logits)
    settings = [Thresholds(score, area) for score in (0.5, 0.96, 0.98) for area in (4, 400, 700)]
    swept = tally_share(predictor, Pages(), sweep=settings).swept
    assert len(runs) == 6
    assert len(set(swept.values())) > 4
    for setting in settings:
        plain = replace(predictor, config=replace(predictor.config, **setting.by_key))
        assert swept[setting] == tally_share(plain, Pages()).counts


def test_the_best_setting_moves_no_further_than_the_evidence_asks():
    present = Thresholds(0.87, 20)
    grid = grid_around(present)
    assert best_setting(dict.fromkeys(grid, Counts()), present) == present
    table = {setting: Counts(1, 2, 2, *[1 + (setting.min_score <= 0.7)] * 2) for setting in grid}
    assert best_setting(table, present) == Thresholds(0.7, 20)


@pytest.mark.parametrize(
    ("best", "wording"),
    [
        ((0.5, 16), r"min_score=0.5 is the lowest tried\. .* -o test_cfg.min_score=0.25\.$"),
        ((0.99, 256), r"and min_area=256 is the highest tried.* test_cfg.min_score=0.995 test_cfg.min_area=512\.$"),
        ((0.9, 16), None),
        ((1, 0), None),  # nothing lies beyond these
    ],
)
def test_a_best_setting_on_the_grids_edge_says_how_to_look_further(best, wording):
    best = Thresholds(*best)
    notice = edge_notice(dict.fromkeys(grid_around(best), Counts()), best)
    assert re.search(wording, notice) if wording else notice is None
