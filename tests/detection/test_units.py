from dataclasses import replace

import pytest

from psenet.configs.schema import Source
from psenet.datasets.sources import open_source
from psenet.detection.units import unit_of
from tests.label_files import write_image


def unit(path):
    return unit_of(open_source(Source(type="TextDataset", path=str(path)), "data"))


@pytest.mark.parametrize(
    ("length", "step", "text", "expected"),
    [
        (40, 46, "word{}", "words"),
        (120, 126, "word{}", "words"),  # long, but each is close behind another
        (40, 150, "No. {}", "lines"),
        (120, 200, "text", "lines"),
        (120, 200, "发票号码{}", "lines"),
        (40, 150, "number plate", "words"),  # the name of a class
    ],
)
def test_spaces_in_the_texts_tell_and_else_the_shapes(tmp_path, length, step, text, expected):
    write_image(tmp_path / "a.png", 0, (400, 600))
    corners = [(x, y) for y in range(0, 200, 30) for x in (0, step, 2 * step)]
    rows = [f"{x},{y},{x + length},{y},{x + length},{y + 14},{x},{y + 14},{text.format(x + y)}" for x, y in corners]
    (tmp_path / "gt_a.txt").write_text("\n".join(rows), encoding="utf-8")
    assert unit(tmp_path) == expected


@pytest.mark.shared
@pytest.mark.parametrize(("folder", "expected"), [("funsd", "words"), ("sroie", "lines"), ("td500", "lines")])
def test_public_sets(shared, folder, expected):
    records = open_source(Source(type="TextDataset", path=str(shared / "data" / folder)), "data")
    assert unit_of(records) == expected
    transcribed = records.instances
    records.instances = lambda index: [replace(label, text="") for label in transcribed(index)]
    assert unit_of(records) == expected


def test_untranscribed_lines_count_as_lines_among_many_short_fields(tmp_path):
    write_image(tmp_path / "a.png", 0, (400, 600))
    boxes = [(x, y, length) for y in range(0, 200, 30) for x, length in ((0, 200), (300, 12), (400, 45))]
    rows = [f"{x},{y},{x + length},{y},{x + length},{y + 14},{x},{y + 14},text" for x, y, length in boxes]
    (tmp_path / "gt_a.txt").write_text("\n".join(rows))
    assert unit(tmp_path) == "lines"
