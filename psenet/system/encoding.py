"""Tells how the text of a user's file is encoded."""

import math
import re

import charset_normalizer

_NARROW = ["utf_8", "gb18030", "cp1252"]
#: Their digits and punctuation have NUL bytes.
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
#: No byte below "0" is part of a longer character in a narrow encoding.
_TO_SPACES = bytes.maketrans(bytes(range(ord("0"))), b" " * ord("0"))
#: Accents come singly, or as a pair inside a word. GBK would take them and the next letter for a Chinese character.
_ACCENTS = re.compile(rb"(?<![\x80-\xff])[\x80-\xff](?![\x80-\xff])|(?<=[A-Za-z])[\xdf-\xff]{2}(?=[a-z])")


def detect_encoding(data: bytes) -> str | None:
    """The codec that reads `data`, or None if none does. A byte order mark may stay in the text."""
    narrow = b"\0" not in data
    if narrow:  # the library looks at a few places only, where labels hold mostly numbers
        data = b" ".join(word for word in data.translate(_TO_SPACES).split() if not word.isascii())
    # Labels are not prose, so no reading is refused for looking messy, and no word in them declares an encoding.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_NARROW if narrow else _NARROW + _WIDE, threshold=math.inf, preemptive_behaviour=False
    )
    # By rank alone, "€5" or "Öl" in UTF-8 would be read as another encoding.
    if narrow and any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf_8"
    if narrow and any("cp1252" in match.could_be_from_charset for match in matches):
        accents = sum(map(len, _ACCENTS.findall(data)))
        if 2 * accents >= len(data) - len(data.decode("ascii", "ignore")):
            return "cp1252"
    return matches[0].encoding if matches else None
