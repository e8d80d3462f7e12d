"""How commands speak. Results go to standard output, and all else to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def notify(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def with_progress(items: Sequence[T], description: str) -> Iterable[T]:
    """Show a progress bar while the items are consumed, if standard error is a terminal."""
    from rich.console import Console
    from rich.progress import track

    if not sys.stderr.isatty():
        return items
    return track(items, description, console=Console(stderr=True), transient=True)


def print_scores(scores: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(scores))
    else:
        print("{images} images: precision {precision:.4f}, recall {recall:.4f}, hmean {hmean:.4f}".format(**scores))
