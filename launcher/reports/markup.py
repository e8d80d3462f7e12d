"""Builds HTML in which every value is escaped unless it is already `Html`."""

import html
from collections.abc import Iterable, Sequence


class Html(str):
    """Markup that is safe to place as it is."""


def join(*children: object) -> Html:
    """Lists and generators are flattened, and None is left out."""
    return Html("".join(map(_content, children)))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    return Html(f"{void(name, **attributes)}{join(*children)}</{name}>")


def void(name: str, /, **attributes: object) -> Html:
    """An opening tag alone. Write `class_` for `class`, and `aria_label` for `aria-label`."""
    pairs = ((key.rstrip("_").replace("_", "-"), html.escape(str(value))) for key, value in attributes.items())
    return Html(f"<{name}" + "".join(f' {key}="{value}"' for key, value in pairs) + ">")


def table(head: Sequence[object], rows: Iterable[Sequence[object]], class_: str) -> Html:
    """The first cell of each row names it."""
    top = tag("thead", tag("tr", (tag("th", cell) for cell in head))) if head else None
    body = (tag("tr", tag("th", name), (tag("td", cell) for cell in cells)) for name, *cells in rows)
    return tag("div", tag("table", top, tag("tbody", body), class_=class_), class_="card")


def note(*children: object) -> Html:
    return tag("p", *children, class_="note")


def swatch(colour: str, *label: object) -> Html:
    return tag("span", tag("i", style=f"background:{colour}"), *label, class_="swatch")


def _content(child: object) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return join(*child)
    return "" if child is None else html.escape(str(child))
