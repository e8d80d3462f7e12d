"""The folder layouts of the original's `PSENET_*` data sets."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from psenet.configs.schema.data import Source
from psenet.datasets.files import File, folder_files
from psenet.datasets.sources.label_search import labels_among
from psenet.datasets.sources.location import Location, format_setting, with_images
from psenet.errors import DataError


@dataclass(frozen=True)
class Layout:
    default_root: Path
    title: str
    #: None where releases differ, so that it has to be detected.
    format: str | None
    #: For each split, its labels and its image folder under the root.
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
        for path in (root, labels, images):
            if not path.exists():
                raise DataError(
                    f"{key}: {path.absolute()} does not exist. Put {self.title} there, "
                    f"or set {key}.root to the folder that holds {self.splits[split][0]}."
                )
        files = folder_files(labels) if labels.is_dir() else [File.at(labels)]
        return with_images(labels_among(files, labels, self.format, format_setting(key)), labels, images, key)


LAYOUTS = {
    "PSENET_IC15": Layout(
        Path("data/ICDAR2015/Challenge4"),
        "ICDAR 2015",
        "icdar2015",
        {
            "train": ("ch4_training_localization_transcription_gt", "ch4_training_images"),
            "test": ("ch4_test_localization_transcription_gt", "ch4_test_images"),
        },
    ),
    "PSENET_TT": Layout(
        Path("data/total_text"),
        "Total-Text",
        None,
        {
            "train": ("Groundtruth/Polygon/Train", "Images/Train"),
            "test": ("Groundtruth/Polygon/Test", "Images/Test"),
        },
    ),
    "PSENET_CTW": Layout(
        Path("data/ctw1500"),
        "CTW1500",
        "ctw1500",
        {
            "train": ("train/text_label_curve", "train/text_image"),
            "test": ("test/text_label_circum", "test/text_image"),
        },
    ),
    "PSENET_Synth": Layout(Path("data/SynthText"), "SynthText", "synthtext", {"train": ("gt.mat", ".")}),
}
