"""Fills a sheet with blocks, from the top down: paragraphs, form fields, tables and the like.

A block takes a column and the y where it starts, and returns the y where it ends.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from psenet.datasets.generated import marks, styles, words
from psenet.datasets.generated.fonts import Box, Style
from psenet.datasets.generated.sheet import Sheet


@dataclass(frozen=True)
class Column:
    sheet: Sheet
    left: float
    right: float
    #: The type of the page itself, and of what was filled in.
    body: Style
    entry: Style
    #: The thickness of rules.
    pen: float

    def baselines(self, top: float, pitch: float, most: int) -> list[float]:
        """Of one line or more, `pitch` capitals apart. They stop where the sheet does."""
        step = pitch * self.body.height
        count = min(self.sheet.rng.randint(1 + most // 4, most), max(int((self.sheet.height - top) / step) + 1, 1))
        return [top + step * (line + 1) - 0.4 * self.body.height for line in range(count)]


Block = Callable[[Column, float], float]


def fill(column: Column, blocks: Mapping[Block, float], gap: float = 1.2) -> Iterator[Box]:
    """Draws blocks, chosen by their weights, and yields each one's box. `gap` is their mean distance in capitals."""
    rng, height = column.sheet.rng, column.body.height
    y = rng.uniform(-12, 12)
    while y < column.sheet.height - 4:
        (block,) = rng.choices(list(blocks), list(blocks.values()))
        top, y = y, block(column, y)
        yield column.left, top, column.right, y
        y += 2 + rng.expovariate(1 / (gap * height))


def paragraph(column: Column, top: float) -> float:
    sheet, rng = column.sheet, column.sheet.rng
    style = rng.choice((column.body, column.body, column.entry))
    if rng.random() < 0.25:
        style = styles.printed(rng, max(style.height * rng.uniform(0.7, 1), 4.8), capitals=0.1)
    pitch = rng.triangular(1.4, 2.4, 1.6) + 0.5 * style.by_hand
    is_ruled, is_list, is_justified = rng.random() < 0.12, rng.random() < 0.2, rng.random() < 0.3
    baselines = replace(column, body=style).baselines(top, pitch + 0.7 * is_ruled, 8)
    marker, prose = rng.choice(("1.", "1.", "(1)", "A.", "1)", None, None)), words.prose(rng)
    for y in baselines:
        left, right, size = column.left, column.right, style.height
        if is_list:
            if marker is None:
                sheet.fill(marks.ellipse((left + size, y - 0.7 * size, left + 1.5 * size, y - 0.2 * size), 8))
            elif rng.random() < 0.7:
                sheet.write([words.number(rng, marker)], style, left, right, y)
            left += 3.6 * size
        if is_list or y == baselines[-1]:
            right -= rng.uniform(0, 0.6) * (right - left)
        spaced = replace(style, space=min(style.space * rng.uniform(1, 1.8), 1.1)) if is_justified else style
        start, end = sheet.write(prose, spaced, left, right, y)
        if is_ruled:
            _underline(column, column.left, column.right, y)
        elif rng.random() < 0.06:
            _underline(column, start, end, y)
    return baselines[-1] + 0.5 * style.height


def heading(column: Column, top: float) -> float:
    sheet, rng = column.sheet, column.sheet.rng
    style = styles.display(rng, min(column.body.height * (1 + 2.5 * rng.random() ** 4), 40))
    if rng.random() < 0.35:
        style = replace(column.body, capitals=True)
    kind, align, y = rng.random(), rng.choice((0, 0.5, 0.5)), top + 2
    for _ in range(rng.choice((1, 1, 2))):
        y += 1.5 * style.height
        start, end = sheet.write(words.phrase(rng, 5), style, column.left + 3, column.right - 3, y, align)
        if kind < 0.3:
            _underline(column, start, end, y)
    box = (column.left, top, column.right, y + 0.6 * style.height + 2)
    if kind > 0.86:
        sheet.invert(box)
    elif kind > 0.78:
        marks.shade(sheet, box)
    elif kind > 0.68:
        sheet.frame(box, column.pen)
    return box[3]


def centred(column: Column, top: float) -> float:
    """Closely set lines of an address or a greeting."""
    sheet, rng = column.sheet, column.sheet.rng
    baselines, align = column.baselines(top, rng.uniform(1.35, 1.9), 5), rng.choice((0, 0.5, 0.5))
    for y in baselines:
        text = [*words.label(rng, rng.choice((",", ":", ""))), *words.value(rng)]
        sheet.write(text, column.body, column.left, column.right, y, align)
    return baselines[-1] + 0.4 * column.body.height


def fields(column: Column, top: float) -> float:
    """Rows of `label: value`, on lines, dots or nothing. Colons may stand apart, below each other."""
    sheet, rng, size = column.sheet, column.sheet.rng, column.body.height
    ending, has_lines, dash = rng.choice((":", ":", "")), rng.random() < 0.5, rng.choice((0, 0, 0, 0, 0, 0, 1, 2.5))
    has_colons = not ending and rng.random() < 0.5
    tab = rng.uniform(6, 16) * size * (rng.random() < 0.5)
    pitch = max(rng.triangular(1.6, 3.8, 2), 1.6 * column.entry.height / size)
    baselines = column.baselines(top, pitch, 7)
    for y in baselines:
        edges = _split(column, rng.choice((1, 1, 2, 2, 3)), narrowest=12 * size)
        for left, right in pairwise(edges):
            _, end = sheet.write(words.label(rng, ending), column.body, left, right - 3 * size, y)
            if has_colons:
                colon = max(end + 0.5 * size, min(left + tab, right - 5 * size))
                _, end = sheet.write([":"], column.body, colon, right, y)
            start = max(end + 0.3 * size, min(left + tab, right - 5 * size))
            if rng.random() < 0.8:
                lift = rng.uniform(-0.1, 0.35) * size * has_lines
                indent = rng.triangular(0.2, 4, 0.4) * size
                sheet.write(words.value(rng), column.entry, start + indent, right - size, y - lift)
            if has_lines:
                line = y + rng.uniform(0, 0.25) * size
                sheet.rule(start, line, right - size, line, column.pen, dash)
    return baselines[-1] + 0.6 * size


def cells(column: Column, top: float) -> float:
    """A form of boxes, each with a small label and what was filled in below."""
    sheet, rng = column.sheet, column.sheet.rng
    small = replace(column.body, height=max(column.body.height * rng.uniform(0.7, 0.9), 4.8))
    height = 1.8 * small.height + rng.uniform(1.8, 2.8) * column.entry.height
    for _ in range(rng.randint(1, 4)):
        for left, right in pairwise(_split(column, rng.randint(1, 4), narrowest=8 * small.height)):
            sheet.frame((left, top, right, top + height), column.pen)
            sheet.write(words.phrase(rng), small, left + 2, right - 2, top + 1.35 * small.height + 1)
            if rng.random() < 0.75:
                y = top + height - rng.uniform(0.1, 0.6) * column.entry.height
                sheet.write(words.value(rng), column.entry, left + 3, right - 2, y, 0.5 * rng.random())
        top += height
    return top


def table(column: Column, top: float) -> float:
    sheet, rng = column.sheet, column.sheet.rng
    style = column.body if column.entry.by_hand else rng.choice((column.body, column.entry))
    edges = _split(column, rng.randint(2, 7), narrowest=5 * style.height)
    patterns = [words.number_pattern(rng) if rng.random() < (0.75 if n else 0.2) else None for n in range(len(edges))]
    has_rows, has_columns, align = rng.random() < 0.55, rng.random() < 0.55, rng.choice((0, 0.5, 0.5, 1))
    pitch, filled = rng.triangular(1.55 + 0.3 * has_rows, 3.2, 2), rng.uniform(0.5, 1.2)
    baselines, below = replace(column, body=style).baselines(top, pitch, 8), rng.uniform(0.1, 0.45) * (pitch - 1)
    bottom = top
    for row, baseline in enumerate(baselines):
        above, bottom = bottom, baseline + 0.4 * style.height
        y = bottom - below * style.height
        for (left, right), pattern in zip(pairwise(edges), patterns, strict=False):
            if not row:
                sheet.write(words.phrase(rng, 2), column.body, left + 2, right - 3, y, align)
            elif rng.random() < filled:
                text = [words.number(rng, pattern)] if pattern else words.phrase(rng)
                sheet.write(text, style, left + 2, right - 3, y, align if pattern else 0)
        if not row and rng.random() < 0.15:
            rng.choice((Sheet.invert, marks.shade))(sheet, (column.left, above, column.right, bottom))
        elif has_rows or not row:
            sheet.rule(column.left, bottom, column.right, bottom, column.pen)
    if has_columns:
        sheet.frame((column.left, top, column.right, bottom), column.pen * rng.choice((1, 1, 2)))
        for x in edges[1:-1]:
            sheet.rule(x, top, x, bottom, column.pen)
    return bottom + 2


def goods(column: Column, top: float) -> float:
    """The rows of an invoice: roomy cells, many of which hold one character."""
    sheet, rng = column.sheet, column.sheet.rng
    style = column.body if column.entry.by_hand else rng.choice((column.body, column.entry))
    size = style.height
    edges = _split(column, rng.randint(2, 7), narrowest=3.5 * size)
    cells: list[Callable[[], list[str]]] = [lambda: [words.lone(rng)]] * 3
    cells += [lambda: words.phrase(rng), lambda: [words.number(rng, "19.99")], lambda: [words.number(rng, "19")]]
    columns = [(rng.choice(cells), rng.choice((0, 0.5, 0.5, 1))) for _ in edges]
    has_rows, has_columns, pitch = rng.random() < 0.6, rng.random() < 0.6, rng.uniform(1.7, 4)
    padding = rng.uniform(0.3, 1) * size
    bottom = top
    for _ in range(rng.randint(2, 8)):
        bottom += pitch * size
        for (left, right), (cell, align) in zip(pairwise(edges), columns, strict=False):
            if rng.random() < 0.9:
                sheet.write(cell(), style, left + padding, right - padding, bottom - (pitch - 1) * size / 2, align)
        if has_rows:
            sheet.rule(column.left, bottom, column.right, bottom, column.pen)
    if has_columns:
        for left, right in pairwise(edges):
            sheet.frame((left, top, right, bottom), column.pen)
    return bottom + 2


def vertical(column: Column, top: float) -> float:
    """Text that runs downwards, in columns from right to left. Only square characters are set so."""
    sheet, rng = column.sheet, column.sheet.rng
    if not sheet.has_squares:
        return paragraph(column, top)
    style = replace(column.body, height=column.body.height * rng.choice((1, 1, 1.5)), stretch=1)
    length, pitch = round(rng.uniform(5, 24) * style.height), rng.uniform(1.7, 2.8) * style.height
    width = round((column.right - column.left) * rng.choice((1, 1, rng.uniform(0.2, 1))))
    piece, prose = sheet.another(length, width, for_columns=True), words.prose(rng)
    for line in range(1, int(width / pitch) + 1):
        end = length * rng.choice((1, 1, 1, rng.uniform(0.3, 1)))
        piece.write(prose, style, 0, end, line * pitch - 0.5 * style.height)
    sheet.paste(piece, round(column.right) - width, round(top), turns=3)
    return top + length


def banner(column: Column, top: float) -> float:
    """A line that is many times as high as the text around it."""
    rng = column.sheet.rng
    style = styles.display(rng, rng.uniform(22, 60))
    y = top + 1.3 * style.height
    right = column.right + 150 if column.right >= column.sheet.width else column.right
    start, end = column.sheet.write(words.phrase(rng, 2), style, column.left, right, y)
    return y + 0.45 * style.height if end > start else top


def choices(column: Column, top: float) -> float:
    """Options, each with a box or a short line to tick."""
    sheet, rng, size = column.sheet, column.sheet.rng, column.body.height
    edges, kind, side = (
        _split(column, rng.randint(1, 4), narrowest=9 * size),
        rng.random(),
        rng.uniform(0.9, 1.5) * size,
    )
    baselines = column.baselines(top, rng.uniform(1.9, 3), 4)
    for y in baselines:
        for left, right in pairwise(edges):
            if kind < 0.3:
                _underline(column, left, left + 2.5 * size, y)
                if rng.random() < 0.4:
                    sheet.write([rng.choice("XXx")], column.entry, left, left + 2.5 * size, y, 0.5)
            else:
                marks.check_box(sheet, left, y + 1, side, column.pen, is_round=kind > 0.88)
            start = left + (3 * size if kind < 0.3 else side + 0.6 * size)
            sheet.write(words.phrase(rng), column.body, start, right - size, y)
    return baselines[-1] + 0.6 * size


def prices(column: Column, top: float) -> float:
    """Items on the left and figures on the right, as on a receipt or in a list of contents."""
    sheet, rng, style = column.sheet, column.sheet.rng, column.body
    baselines, has_dots = column.baselines(top, rng.uniform(1.45, 2.2), 9), rng.random() < 0.3
    pattern = rng.choice(("1.99", "19.99", "$1.99", "1,99", "19", "1,999.99"))
    for y in baselines:
        start, _ = sheet.write([words.number(rng, pattern)], style, column.left, column.right, y, 1)
        item = [words.number(rng, "1")] * (rng.random() < 0.3) + words.phrase(rng, 4)
        _, end = sheet.write(item, style, column.left, start - style.height, y)
        if has_dots:
            for x in range(round(end + 3), round(start - 4), round(0.6 * style.height)):
                sheet.rule(x, y - 1, x, y - 1, 0.15 * style.height)
    return baselines[-1] + 0.5 * style.height


def buttons(column: Column, top: float) -> float:
    """A row of tabs, buttons, or words with an icon each."""
    sheet, rng, size = column.sheet, column.sheet.rng, column.body.height
    kind, x, bottom = rng.random(), column.left, top + 2.8 * size
    while x < column.right - 6 * size:
        has_icon = kind < 0.35
        if has_icon:
            marks.emblem(sheet, (x, top + 0.7 * size, x + 1.4 * size, bottom - 0.7 * size))
        start = x + (2 if has_icon else 1) * size
        _, end = sheet.write(words.phrase(rng, 2), column.body, start, column.right - size, top + 1.9 * size)
        if kind > 0.75:
            sheet.invert((x, top, end + size, bottom))
        elif kind > 0.5:
            sheet.frame((x, top, end + size, bottom), column.pen)
        x = end + rng.uniform(1.5, 3) * size
    return bottom + 1


def divider(column: Column, top: float) -> float:
    rng = column.sheet.rng
    if rng.random() < 0.3:
        y = top + 1.3 * column.body.height
        column.sheet.decorate(rng.choice("--==*.") * 4, column.body, column.left, column.right, y)
        return y + 0.3 * column.body.height
    thickness, dash = column.pen * rng.choice((1, 1, 2, 4)), rng.choice((0, 0, 0, 1.5, 4))
    lines, step = rng.choice(((1, 0), (1, 0), (2, thickness + 1.5), (3, 2 * column.body.height)))
    for line in range(lines):
        y = top + 2 + line * step
        column.sheet.rule(column.left, y, column.right, y, thickness, dash)
    return y + thickness + 2


def signatures(column: Column, top: float) -> float:
    sheet, rng, size = column.sheet, column.sheet.rng, column.body.height
    y = top + rng.uniform(2.5, 4) * size
    for left, right in pairwise(_split(column, 2, narrowest=10 * size)):
        sheet.rule(left, y, right - 2 * size, y, column.pen)
        sheet.write(words.phrase(rng), column.body, left, right - 2 * size, y + 1.5 * size, rng.choice((0, 0.5)))
        if rng.random() < 0.7:
            marks.scribble(sheet, (left + size, top, left + rng.uniform(0.4, 0.9) * (right - left), y + 0.5 * size))
    return y + 2 * size


def figure(column: Column, top: float) -> float:
    """A logo, picture, chart or barcode, with a few lines beside it."""
    sheet, rng, size = column.sheet, column.sheet.rng, column.body.height
    draw = rng.choice((marks.emblem, marks.emblem, marks.picture, marks.chart, marks.barcode))
    height = rng.uniform(18, 50) if draw in (marks.emblem, marks.barcode) else rng.uniform(40, 90)
    width = min(height * (1 if draw is marks.emblem else rng.uniform(1, 2.5)), (column.right - column.left) / 2)
    left, text = column.left, (column.left + width + size, column.right)
    if rng.random() < 0.5:
        left, text = column.right - width, (column.left, column.right - width - size)
    draw(sheet, (left, top, left + width, top + height))
    for line in range(1, int(height / (1.8 * size)) + 1):
        sheet.write(words.value(rng), column.body, *text, top + 1.8 * size * line - 0.5 * size)
    return top + height


def stamp(column: Column, top: float) -> float:
    """A serial number or a few heavy words, worn, and sometimes framed."""
    rng = column.sheet.rng
    piece = stamped(column.sheet, 200)
    left = rng.uniform(column.left, max(column.right - piece.width, column.left))
    if left + piece.width > column.right:
        return top
    column.sheet.paste(piece, round(left), round(top))
    return top + piece.height


def stamped(sheet: Sheet, longest: int) -> Sheet:
    """A stamp on a sheet of its own, which is just large enough."""
    rng = sheet.rng
    style, is_number = styles.display(rng, rng.uniform(8, 16)), rng.random() < 0.65
    piece = sheet.another(longest, round(2.1 * style.height))
    text = [words.number(rng, "1" + "9" * rng.randint(5, 9))] if is_number else words.phrase(rng)
    _, end = piece.write(text, style, 4, longest - 8, 1.5 * style.height)
    piece.trim(round(end) + 4)
    if not is_number and rng.random() < 0.5:
        piece.frame((0, 0, piece.width - 1.5, piece.height - 1.5), 1.5)
    marks.fade(piece)
    return piece


def _underline(column: Column, left: float, right: float, baseline: float) -> None:
    y = baseline + column.sheet.rng.uniform(-0.03, 0.3) * column.body.height
    column.sheet.rule(left, y, right, y, column.pen)


def _split(column: Column, parts: int, narrowest: float) -> list[float]:
    """The edges of up to so many parts of a column, of uneven widths."""
    width = column.right - column.left
    parts = max(min(parts, int(width / narrowest)), 1)
    inner = (column.left + width * (edge + column.sheet.rng.uniform(-0.2, 0.2)) / parts for edge in range(1, parts))
    return [column.left, *inner, column.right]


FORM: dict[Block, float] = {
    fields: 5,
    paragraph: 3,
    heading: 2.5,
    table: 2.2,
    goods: 1,
    cells: 1,
    choices: 1.2,
    prices: 0.3,
    divider: 1,
    signatures: 0.6,
    figure: 0.6,
    stamp: 0.4,
}
INVOICE: dict[Block, float] = {goods: 5, fields: 3, cells: 1.5, heading: 1.5, prices: 1, figure: 0.7, vertical: 0.4}
POSTER: dict[Block, float] = {banner: 3, paragraph: 3, heading: 2, figure: 1, vertical: 1}
BOOK: dict[Block, float] = {vertical: 5, heading: 1, figure: 0.5}
LETTER: dict[Block, float] = {paragraph: 8, heading: 1.5, fields: 1, figure: 0.7, table: 0.5, signatures: 0.3}
RECEIPT: dict[Block, float] = {
    prices: 4,
    centred: 2.5,
    heading: 1.5,
    divider: 2,
    fields: 2,
    goods: 1,
    table: 1,
    figure: 0.5,
}
SCREEN: dict[Block, float] = {paragraph: 4, heading: 3, buttons: 2.5, figure: 1.5, table: 1, choices: 1, prices: 0.5}
