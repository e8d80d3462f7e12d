"""Tells how the text of a user's file is encoded."""

import math

import charset_normalizer

_NARROW = ["utf_8", "gb18030", "cp1252"]
#: Their digits and punctuation have NUL bytes.
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
#: No byte below "0" is part of a longer character in a narrow encoding.
_TO_SPACES = bytes.maketrans(bytes(range(ord("0"))), b" " * ord("0"))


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
    return matches[0].encoding if matches else None
