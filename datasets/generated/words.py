"""Made-up text with the word lengths, numbers and punctuation of English documents."""

import string
from collections.abc import Iterator
from functools import cache
from random import Random

_COMMON = (  # noqa: SIM905
    "the the the the of of of to to to and and in in a a is is for for on be by or as at it if we no I an "
    "all are not was you our per any will with this that from have each than when your"
).split()
_LABELS = (  # noqa: SIM905
    "Name Date No. To From Total Type Code Page Fax Tel. Item Qty Tax Yes No Other Title City Zip Ref. Dept. Mr. Dr. "
    "Inc. Co. cc Re ID N/A Address Amount Subject Number Signature Description"
).split()
_ONSETS = ("", "", *"bcccddffghjkllmmnnppprrrssstttvw", "ch", "sh", "th", "st", "pr", "tr", "pl", "gr", "qu", "sp")
_VOWELS = (*"aaaeeeeeiiiooouy", "ea", "ou", "io", "ee")
_CODAS = ("",) * 9 + (*"nnnrrsstlldmcgpx", "nt", "ng", "ck", "ll", "st")
_ENDINGS = ("",) * 8 + ("s", "s", "e", "ed", "ing", "tion", "er", "ly", "al", "ment")
#: 9 stands for a digit, 1 for one that is not zero, and A for a capital.
_NUMBERS = (
    *("9", "9", "1", "19", "19", "19", "199", "199", "1999", "19999", "1.9", "19.9", "0.99", ".999", "19.99", "199.9"),
    *("$1.99", "$19.99", "$1,999", "$19,999.00", "1,999", "199,999", "19%", "1.9%", "(19)", "#199", "-1.9", "19:99"),
    *("1/19/99", "19/19/1999", "1-19-99", "199-9999", "199-199-9999", "A-199", "AA1999", "1A", "19999999", "A", "X"),
)
_SIGNS = ("&", "-", "-", "/", "#", "$", "%", "=", "+", "*", "x", "@")
_VOCABULARY = 4096


def word(rng: Random) -> str:
    return _vocabulary()[int(rng.random() * _VOCABULARY)]


def number(rng: Random, pattern: str | None = None) -> str:
    choices = {"9": string.digits, "1": string.digits[1:], "A": string.ascii_uppercase}
    return "".join(rng.choice(choices[sign]) if sign in choices else sign for sign in pattern or number_pattern(rng))


def lone(rng: Random) -> str:
    """One character, such as a quantity or a grade."""
    return rng.choice("1111222333456789000" if rng.random() < 0.75 else string.ascii_uppercase + "XXx%$#*-")


def number_pattern(rng: Random) -> str:
    return rng.choice(_NUMBERS)


def prose(rng: Random) -> Iterator[str]:
    """Sentences without end."""
    starts = rng.random() < 0.3
    while True:
        kind, mark = rng.random(), rng.random()
        if kind < 0.01:
            yield rng.choice(_SIGNS)
            continue
        text = number(rng) if kind < 0.05 else rng.choice(_COMMON) if kind < 0.44 else word(rng)
        if starts or kind > 0.92:
            text = text[0].upper() + text[1:]
        starts = mark < 0.06
        if mark < 0.13:
            text += "." if starts else rng.choice(",,,,,,;:?)")
        elif mark < 0.16:
            text = rng.choice(("({})", "({}", '"{}"', "{}'s", "{}-" + word(rng))).format(text)
        yield text


def phrase(rng: Random, most: int = 3) -> list[str]:
    """A name or a title of up to `most` words."""
    words = []
    for position in range(rng.randint(1, most)):
        kind = rng.random()
        if kind < 0.2:
            words.append(rng.choice(_LABELS))
        elif kind < 0.32 and position:
            words.append(rng.choice(_COMMON if kind < 0.29 else _SIGNS))
        else:
            words.append(f"({word(rng)})" if kind > 0.97 else word(rng).capitalize())
    return words


def label(rng: Random, ending: str) -> list[str]:
    *words, last = phrase(rng)
    return [*words, last + ending]


def value(rng: Random) -> list[str]:
    """What is filled into a form."""
    kind = rng.random()
    if kind < 0.35:
        return [number(rng)]
    if kind < 0.45:
        return [number(rng), word(rng)[: rng.randint(1, 5)]]
    if kind < 0.53:
        return [word(rng).capitalize(), number(rng, rng.choice(("1,", "19,"))), number(rng, "1999")]
    if kind < 0.65:
        return [*(number(rng, "A.") for _ in range(rng.randint(1, 2))), word(rng).capitalize()]
    if kind < 0.69:
        return [number(rng, "(199)"), number(rng, "199-9999")]
    if kind < 0.71:
        return [f"{word(rng)}{rng.choice('@.')}{word(rng)}.example"]
    return phrase(rng, 4)


@cache
def _vocabulary() -> list[str]:
    rng, words = Random(0), list[str]()
    while len(words) < _VOCABULARY:
        syllables = rng.choice((1, 1, 1, 2, 2, 2, 3))
        text = "".join(rng.choice(parts) for parts in (_ONSETS, _VOWELS, _CODAS) * syllables) + rng.choice(_ENDINGS)
        if 2 < len(text) < 14:
            words.append(text)
    return words
