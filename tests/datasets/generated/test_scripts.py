from random import Random

import numpy as np
import pytest

from psenet.datasets.generated import fonts, scripts, typefaces, words
from psenet.datasets.generated.scripts import Lettering
from psenet.datasets.generated.sheet import Sheet

STYLE = fonts.Style(typefaces.Face("DejaVuSans"), 12)


@pytest.fixture
def chinese():
    found = [script for script in scripts.available() if script.name == "Chinese"]
    if not found:
        pytest.skip("needs the font Noto Sans CJK")
    return Lettering(found[0], typefaces.installed(found[0].faces)[0])


@pytest.mark.parametrize("script", scripts.available(), ids=lambda script: script.name)
def test_each_face_has_its_scripts_characters_and_not_the_box_for_a_missing_one(script):
    for face in set(typefaces.installed(script.faces)):
        font = typefaces.open_font(face, 20)
        missing = bytes(font.getmask("\U0010fffd"))
        text = "".join(script.spell(Random(seed), 9) for seed in range(30))
        assert [character for character in text if bytes(font.getmask(character)) == missing] == [], face


def test_text_without_spaces_is_one_run(chinese):
    pieces = ["你好", scripts.JOINED + "世界", "再见"]
    (first, one), (second, other) = fonts.typeset(pieces, STYLE, 300, 1, chinese).words
    assert (first, second) == ("你好世界", "再见")
    assert one[2] - one[0] == pytest.approx(2 * (other[2] - other[0]), rel=0.1)


def test_a_column_is_a_tall_word_whose_characters_stand_upright(chinese):
    sheet = Sheet(Random(0), lettering=chinese)
    piece = sheet.another(200, 30, for_columns=True)
    piece.write(["constitutional"], STYLE, 5, 195, 20)
    sheet.paste(piece, 50, 50, turns=3)
    ((top_left, top_right, _, bottom_left),) = sheet.corners()
    assert bottom_left[1] - top_left[1] > 3 * (top_right[0] - top_left[0]) > 0


@pytest.mark.parametrize("turns", range(4))
def test_a_polygon_begins_at_the_top_left_of_its_letters(turns):
    sheet, piece = Sheet(Random(0)), Sheet(Random(0), 120, 30)
    piece.write(["Highway"], STYLE, 5, 115, 20)
    sheet.paste(piece, 50, 50, turns)
    ((top_left, top_right, *_),) = sheet.corners()
    assert np.sign(top_right - top_left).tolist() == [[1, 0], [0, -1], [-1, 0], [0, 1]][turns]


@pytest.mark.parametrize(("gap", "is_ruled", "lines"), [(10, False, 1), (10, True, 2), (40, False, 2)])
def test_texts_on_one_baseline_are_one_line_unless_a_gap_or_a_rule_parts_them(gap, is_ruled, lines):
    sheet = Sheet(Random(0))
    _, end = sheet.write(["Total", "due"], STYLE, 5, 200, 50)
    sheet.write([words.number(sheet.rng, "19.99")], STYLE, end + gap, 300, 50)
    sheet.write(["Below"], STYLE, 5, 200, 70)
    if is_ruled:
        sheet.rule(end + gap / 2, 30, end + gap / 2, 55, 1)
    total, due, amount, below = sheet.lines()
    assert total == due != below
    assert len({due, amount}) == lines
