"""Technical drawings and maps: many strokes, with short notes among them that run both ways."""

from psenet.datasets.generated import marks, words
from psenet.datasets.generated.fonts import Box, Style
from psenet.datasets.generated.sheet import Sheet

_MEASURES = ("1", "19", "199", "1999", "19.9", "A1", "A", "A-A", "1:19", "+1.99", "A19", "1x19")


def draw(sheet: Sheet, style: Style) -> None:
    rng = sheet.rng
    for _ in range(rng.randint(4, 12)):
        x, y = rng.uniform(-40, sheet.width), rng.uniform(-40, sheet.height)
        _part(sheet, (x, y, x + rng.uniform(10, 160), y + rng.uniform(10, 160)))
    taken: list[Box] = []
    for _ in range(rng.randint(8, 30)):
        note = _note(sheet, style)
        turns = rng.choice((0, 0, 0, 0, 1, 1, 3))
        width, height = (note.height, note.width) if turns else (note.width, note.height)
        x, y = rng.randint(0, sheet.width - width), rng.randint(0, sheet.height - height)
        gap = 1.8 * style.height
        if not any(x < x1 + gap and x0 - gap < x + width and y < y1 and y0 < y + height for x0, y0, x1, y1 in taken):
            taken.append((x, y, x + width, y + height))
            if rng.random() < 0.85:  # else strokes run through it
                sheet.area(taken[-1])[:] = 0
            sheet.paste(note, x, y, turns)


def _part(sheet: Sheet, box: Box) -> None:
    rng, (left, top, right, bottom) = sheet.rng, box
    kind, pen = rng.random(), rng.choice((0.5, 0.5, 1, 1.5))
    if kind < 0.3:
        sheet.frame(box, pen)
    elif kind < 0.5:
        side = rng.choice((right - left, 12, 7))
        sheet.stroke(marks.ellipse((left, top, left + side, top + side))[: rng.choice((7, 24))], pen, closed=True)
    elif kind < 0.65:
        sheet.rule(left - 100, top, right + 100, top, pen, rng.choice((0, 2, 6)))
        sheet.rule(left, top - 100, left, bottom + 100, pen, rng.choice((0, 2, 6)))
    elif kind < 0.8:  # a hatched section
        depth = rng.uniform(6, 25)
        sheet.frame((left, top, right, top + depth), pen)
        for x in range(round(left), round(right - depth), rng.randint(3, 8)):
            sheet.stroke([(x, top + depth), (x + depth, top)], 0.5)
    else:
        sheet.stroke([(rng.uniform(left, right), rng.uniform(top, bottom)) for _ in range(rng.randint(2, 6))], pen)


def _note(sheet: Sheet, style: Style) -> Sheet:
    """A measure on its arrow, a part's number in a ring, or a few words."""
    rng, size = sheet.rng, style.height
    note, kind = sheet.another(200, round(2.6 * size)), rng.random()
    if kind < 0.2:
        note.trim(note.height)
        note.write([words.lone(rng)], style, 0, note.width, 1.8 * size, 0.5)
        note.stroke(marks.ellipse((1, 1, note.width - 1, note.height - 1)), 0.5, closed=True)
        return note
    text = [words.number(rng, rng.choice(_MEASURES))] if kind < 0.7 else words.phrase(rng)
    margin = rng.uniform(0.3, 2.5) * size
    _, end = note.write(text, style, margin, note.width - margin, 1.6 * size)
    note.trim(max(round(end + margin), 4))
    if kind < 0.6:
        y = 2.1 * size
        note.rule(0, y, note.width, y, 0.5)
        for tip, tail in ((0, 0.7 * size), (note.width, note.width - 0.7 * size)):
            note.fill([(tip, y), (tail, y - 0.2 * size), (tail, y + 0.2 * size)])
    return note
