"""Writing systems other than Latin. Made-up words are spelt anew in one, so every layout serves them all.

A detector does not read, so the text means nothing. It has the look of its script: the shapes, and the spaces or
their absence. A script is used only if the system has a font for it.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from random import Random

from psenet.datasets.generated import typefaces
from psenet.datasets.generated.typefaces import Face, faces

#: Begins a piece of text that goes on from the one before with no space. A line may still end between the two.
JOINED = "\u2060"
_FULL_WIDTH = str.maketrans(",.:;?()", "\uff0c\u3002\uff1a\uff1b\uff1f\uff08\uff09")
#: So many of a script's thousands of characters are used.
_CHARACTERS = 500
#: In text without spaces, the share of words that have one all the same.
_SPACED_WORDS = 0.07


@dataclass(frozen=True)
class Script:
    name: str
    faces: tuple[Face, ...]
    #: Makes a word that stands for so many Latin letters.
    spell: Callable[[Random, int], str]
    has_spaces: bool = True
    #: Its characters fill squares. They have more strokes than letters, and can be set in columns.
    is_square: bool = False

    def respell(self, words: Iterable[str], rng: Random) -> Iterator[str]:
        """Numbers and single letters stay as they are."""
        before = "."
        for word in words:
            text = re.sub(r"[A-Za-z]{2,}", lambda match: self.spell(rng, len(match[0])), word)
            is_latin = text.isascii()
            if self.is_square and not self.has_spaces and not is_latin:
                text = text.translate(_FULL_WIDTH)
            # A full-width mark has a blank side, so a space beside it could not be seen.
            may_part = before[-1].isalnum() and text[0].isalnum()
            is_spaced = (
                self.has_spaces or (is_latin and before.isascii()) or (may_part and rng.random() < _SPACED_WORDS)
            )
            yield text if is_spaced else JOINED + text
            before = text


@dataclass(frozen=True)
class Lettering:
    """A script in one of its faces."""

    script: Script
    face: Face
    #: Characters lie on their sides, to stand upright once the line is turned into a column.
    for_columns: bool = False


def choose(rng: Random, latin: float) -> Lettering | None:
    """None stands for Latin, whose share is `latin`."""
    scripts = available()
    if rng.random() < latin or not scripts:
        return None
    (script,) = rng.choices(scripts, [_SHARES[script] for script in scripts])
    return Lettering(script, typefaces.choose(rng, script.faces))


def available() -> list[Script]:
    return [script for script in _SHARES if typefaces.installed(script.faces)]


def _between(first: int, last: int) -> str:
    return "".join(map(chr, range(first, last + 1)))


@cache
def _common(encoding: str, first_row: int, last_row: int) -> str:
    """An even sample of the rows in which a national standard lists its commonest characters."""
    codes = [bytes((row, cell)) for row in range(first_row, last_row + 1) for cell in range(0xA1, 0xFF)]
    return b"".join(codes[:: len(codes) // _CHARACTERS]).decode(encoding)


def _of(letters: str) -> Callable[[Random, int], str]:
    return lambda rng, length: "".join(rng.choices(letters, k=length))


def _chinese(rng: Random, length: int) -> str:
    plain = "一二三十人大小上下中口日月山川工年元不了的"  # few strokes, and common in real text
    return "".join(rng.choice(plain if rng.random() < 0.2 else _common("gb2312", 0xB0, 0xD6)) for _ in _squares(length))


def _japanese(rng: Random, length: int) -> str:
    kanji = _common("euc_jp", 0xB0, 0xCE)
    kana = rng.choice((_between(0x3041, 0x3093), _between(0x30A1, 0x30F3) + "ーーーー"))
    return "".join(rng.choice(kanji if rng.random() < 0.4 else kana) for _ in _squares(length + 2))


def _korean(rng: Random, length: int) -> str:
    return "".join(rng.choice(_common("euc_kr", 0xB0, 0xC8)) for _ in _squares(length + 1))


def _squares(letters: int) -> range:
    return range((letters + 2) // 3)


def _arabic(rng: Random, length: int) -> str:
    """In the letters' joined forms, from left to right as they are drawn."""
    names = rng.choices(
        ("BEH", "TEH", "HAH", "SEEN", "SAD", "AIN", "FEH", "QAF", "KAF", "LAM", "MEEM", "NOON"), k=length
    )
    forms = ["FINAL", *["MEDIAL"] * (length - 2), "INITIAL"]
    if length > 4:  # nothing joins on after an alef
        names[2] = "ALEF"
        forms[1:3] = "INITIAL", "FINAL"
    return "".join(
        unicodedata.lookup(f"ARABIC LETTER {name} {form} FORM") for name, form in zip(names, forms, strict=True)
    )


_CJK = faces("NotoSansCJK-Regular", "NotoSansCJK-Bold", "NotoSerifCJK-Regular", "NotoSerifCJK-Bold")
_BRUSH = faces("LXGWWenKai-Regular", "LXGWWenKai-Bold")
_EUROPEAN = faces("NotoSans-Regular", "NotoSans-Bold", "NotoSerif-Regular")
_SHARES = {
    Script("Chinese", (*_CJK, *_CJK, *_BRUSH, Face("SmileySans-Oblique")), _chinese, False, True): 13,
    Script("Japanese", (*_CJK, *_BRUSH, Face("DotGothic16-Regular")), _japanese, False, True): 2.5,
    Script("Korean", _CJK, _korean, is_square=True): 1.5,
    Script("Cyrillic", _EUROPEAN, _of(_between(0x430, 0x44F))): 0.6,
    Script("Greek", _EUROPEAN, _of(_between(0x3B1, 0x3C9))): 0.3,
    Script("Arabic", faces("NotoNaskhArabic-Regular", "NotoSansArabic-Bold"), _arabic): 0.9,
    Script("Hebrew", faces("NotoSansHebrew-Regular", "NotoSerifHebrew-Bold"), _of(_between(0x5D0, 0x5EA))): 0.3,
    Script(
        "Devanagari",
        faces("NotoSansDevanagari-Regular", "NotoSerifDevanagari-Bold"),
        _of(_between(0x915, 0x928) + _between(0x92A, 0x930) + "\u093e\u093e\u093e\u0940\u0940\u094b"),
    ): 0.6,
    Script(
        "Thai",
        faces("NotoLoopedThai-Regular", "NotoSansThai-Bold"),
        _of(_between(0xE01, 0xE2E) + _between(0xE40, 0xE44) + "\u0e32\u0e32\u0e32"),
        has_spaces=False,
    ): 0.4,
}
