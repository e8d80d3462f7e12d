"""The folder layouts of the original's `PSENET_*` data sets."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from psenet.configs.schema.data import Source
from psenet.datasets.formats.icdar2015 import ICDAR2015
from psenet.datasets.formats.labels import Format
from psenet.datasets.sources.labelled import Location
from psenet.errors import DataError


@dataclass(frozen=True)
class Layout:
    default_root: Path
    format: Format
    #: For each split, its label folder and its image folder under the root.
    splits: Mapping[str, tuple[str, str]]

    def locate(self, source: Source, key: str) -> Location:
        split = source.split or "train"
        if split not in self.splits:
            raise DataError(
                f"{key}.split: {source.type} has no {split!r} split. Set it to {' or '.join(self.splits)}, "
                "or use type TextDataset with a path."
            )
        root = Path(source.root).expanduser() if source.root else self.default_root
        if (root / self.default_root.name).is_dir():  # given one level up, as data/ICDAR2015
            root /= self.default_root.name
        labels, images = (root / name for name in self.splits[split])
        for folder in (root, labels, images):
            if not folder.is_dir():
                raise DataError(
                    f"{key}: the folder {folder.absolute()} does not exist. Put {self.format.title} there, "
                    f"or set {key}.root to the folder that holds {labels.name} and {images.name}."
                )
        return Location(labels, images, self.format)


LAYOUTS = {
    "PSENET_IC15": Layout(
        Path("data/ICDAR2015/Challenge4"),
        ICDAR2015,
        {
            "train": ("ch4_training_localization_transcription_gt", "ch4_training_images"),
            "test": ("ch4_test_localization_transcription_gt", "ch4_test_images"),
        },
    ),
}
