"""What each object of a run is, by its key. A key is the file's path in a run folder, with forward slashes."""

import enum
import re
from collections.abc import Iterable

from psenet.launcher.runs.checkpoint import FILES, MANIFEST

LEASE = ".lease"
ROWS = "metrics.jsonl"
#: The folder of an overwritten run, until the new one has a checkpoint.
REPLACED = "generations/replaced/"

_CHECKPOINT_FILE = f"({'|'.join(map(re.escape, FILES))})"


class Kind(enum.Enum):
    """A key is of the first kind that matches."""

    #: It means something only on one machine, or only for a moment.
    LOCAL = r"\.lease|\.lock(-holder)?|.*\.partial(/.*)?|generations/initial\.pdparams"
    FOLLOWERS = r"records/node-.*"
    OVERWRITTEN = REPLACED + ".*"
    CHECKPOINT = rf"(generations/step-\d+/)?{_CHECKPOINT_FILE}"
    #: Large, written once, and not needed to go on.
    ARCHIVE = r"generations/(kept-\d+|before-nan|original)/.*|(checkpoint_\d+ep|best_step\d+)\.pdparams"
    BEST = r"(\.next-)?best\.(json|pdparams)"
    METRICS = r"metrics\.jsonl"
    #: What else a resume or a model needs.
    INPUT = r"(inputs|review|thresholds|start_model)\.json|\.launcher|records/.*|generations/start\.pdparams"
    LOG = r"logs/.*"
    #: A run makes these anew from its rows.
    EVENTS = r"dashboards/(events\.out|vdlrecords)\..*"
    #: The status, the report, pictures, and the user's own files.
    OTHER = r"(?s:.*)"


def kind_of(key: str) -> Kind:
    return next(kind for kind in Kind if re.fullmatch(kind.value, key))


def of_kind(keys: Iterable[str], *kinds: Kind) -> list[str]:
    """JSON files come last, since they vouch for the others."""
    return sorted((key for key in keys if kind_of(key) in kinds), key=lambda key: (key.endswith(".json"), key))


def checkpoint_folders(keys: Iterable[str]) -> list[str]:
    """Those that have their manifest, each with its last slash. The top one is "", and the oldest is next."""
    manifests = (key for key in of_kind(keys, Kind.CHECKPOINT) if key.endswith(MANIFEST))
    return sorted(key.removesuffix(MANIFEST) for key in manifests)
