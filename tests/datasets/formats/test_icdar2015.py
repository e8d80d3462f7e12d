import numpy as np
import pytest

from psenet.datasets.formats import FORMATS
from psenet.datasets.formats.detection import choose_labels
from psenet.errors import DataError
from tests.label_files import in_memory

QUAD = "10,20,90,20,90,40,10,40"
CLEAN = f"{QUAD},出口\n{QUAD},###\n"


def file(content):
    return in_memory("gt_a.txt", content)


def read(content):
    *problems, labels = FORMATS["icdar2015"].read(file(content))
    return [(word.polygon.ravel().tolist(), word.ignore, word.text) for word in labels.instances], problems


SAVED_AS = {
    "utf-8": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n,,,\n"),
    "no last newline": CLEAN.strip(),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "floats": CLEAN.replace("0,", "0.0,"),
    "quotes": CLEAN.replace("###", '"###"').replace("90", '"90"'),
    "joined files": CLEAN.replace("\n", "\n\ufeff"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_files_as_people_save_them_read_alike(saved_as):
    points = [10, 20, 90, 20, 90, 40, 10, 40]
    assert read(SAVED_AS[saved_as]) == ([(points, False, "出口"), (points, True, "###")], [])


@pytest.mark.parametrize("text", ["1,000", "154", "#1", "##", "a, b; c", '12"', "a\u2028b", ""])
def test_any_other_transcription_is_a_word(text):
    [(_, ignore, found)], problems = read(f"{QUAD},{text}")
    assert (ignore, found, problems) == (False, text, [])


def test_windows_1252_is_read():
    assert read(f"{QUAD},café\n".encode("cp1252"))[0][0][2] == "café"


def test_every_broken_line_is_reported_and_the_rest_are_read():
    lines = [
        "10,20,90,20,90,40,10,EXIT",
        "",
        f"{QUAD},OK",
        f"nan,{QUAD}",
        f"1e99,{QUAD}",
        "1,5;2,5;3,5;4,5;" * 2,
    ]
    words, problems = read("\n".join(lines))
    assert [text for _, _, text in words] == ["OK"]
    assert [problem.line for problem in problems] == [1, 4, 5, 6]
    assert str(problems[0]) == (
        "labels/gt_a.txt:1: expected 8 coordinates, found 7 in '10,20,90,20,90,40,10,EXIT'. Fix or remove the line."
    )


@pytest.mark.parametrize("content", ["", f"{QUAD},1,000,000", "a broken line"])
def test_detection_allows_for_empty_files_prices_and_broken_lines(content):
    assert choose_labels([file(content)], None, "labels", "--format")[0].name == "icdar2015"


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(DataError, match=r"(?s)--format: there is no format 'icdar'.*icdar2015"):
        choose_labels([], "icdar", "labels", "--format")


def test_written_words_are_read_back():
    rng = np.random.default_rng(0)
    for _ in range(100):
        words = [
            (
                (rng.integers(-400, 400, 8) / 4 + [0, 0, 900, 0, 900, 300, 0, 300]).tolist(),
                False,
                f"a{''.join(rng.choice(list('#,;1 é出'), 4))}z",
            )
            for _ in range(rng.integers(6))
        ]
        assert read("\n".join(f"{','.join(map(str, points))},{text}" for points, _, text in words)) == (
            words,
            [],
        )


@pytest.mark.parametrize("plain_lines", [0, 10_000])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Küche", "cp1252"),
        ("停车场", "gbk"),
        *((text, "utf-8") for text in ("€5", "Öl", "ÀÉÎÕÜ", "charset=gbk 出口")),
        *(("à côté 😀", encoding) for encoding in ("utf-16", "utf-16-be", "utf-32", "utf-32-le")),
    ],
)
def test_a_word_keeps_its_letters_wherever_it_stands(text, encoding, plain_lines):
    words = read((f"{QUAD},plain\n" * plain_lines + f"{QUAD},{text}\n").encode(encoding))[0]
    assert (len(words), words[-1][2]) == (plain_lines + 1, text)


def test_a_long_file_is_not_cut_within_a_character():
    for shift in range(3):
        assert read(("\n" * shift + f"{QUAD},{'出口' * 500}\n" * 100).encode())[0][-1][2] == "出口" * 500
