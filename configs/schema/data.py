"""The `data` section."""

from dataclasses import dataclass, fields
from typing import Annotated, Final, Literal

from psenet.configs.schema.model import MapCount
from psenet.configs.schema.training import (
    AUTO,
    Arguments,
    BelowOne,
    Count,
    Fraction,
    ImportName,
    LoaderConfig,
    PositiveInt,
    Range,
)

Pixels = Annotated[int, Range("from 32 to 16384", lambda value: 32 <= value <= 16384)]
Weight = Annotated[float, Range("above 0 and up to 1000", lambda value: 0 < value <= 1000)]
_PAIR = Range("of the form [least, most]", lambda pair: len(pair) == 2 and pair[0] <= pair[1])
_Angle = Annotated[float, Range("from -180 to 180", lambda value: abs(value) <= 180)]
_Stretch = Annotated[float, Range("from 0.05 to 20", lambda value: 0.05 <= value <= 20)]
_Gain = Annotated[float, Range("from 0 to 20", lambda value: 0 <= value <= 20)]
_Turn = Annotated[float, Range("from 0 to 180", lambda value: 0 <= value <= 180)]

#: The built-in values of a source's `type`, with the keys that locate its data. Any other is `module:Class`.
SOURCE_TYPES: dict[str, tuple[str, ...]] = {
    "PSENET_IC15": ("root", "split"),
    "PSENET_TT": ("root", "split"),
    "PSENET_CTW": ("root", "split"),
    "PSENET_Synth": ("root", "split"),
    "TextDataset": ("path", "format", "images", "categories"),
    "GeneratedText": ("split", "length"),
    "GeneratedPages": ("split", "length"),
    "GeneratedSigns": ("split", "length"),
}
#: The types that the loader gives a section with `sources`, and the `data.val` that `data.train.holdout` makes.
MIX, HOLDOUT = "Mix", "Holdout"
PER_IMAGE: Final = "per_image"
#: What a `holdout` of `auto` becomes, unless there are too few images to spare any.
USUAL_HOLDOUT = 0.15
#: In a `module:Class` section these mean nothing to us, and go to the class.
LOCATING_KEYS = ("split", "root", "path", "format", "images", "categories", "length", "sources")
PATH_KEYS = ("root", "path", "images")


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where images and their labels come from."""

    type: str
    #: Which part of a `PSENET_*` or `Generated*` set. The loader fills it in from the section's name.
    #: A `TextDataset` that has several splits goes by that name too.
    split: Literal["train", "val", "test"] | None = None
    #: The folder of a `PSENET_*` set, where it is not at the original's place under `data/`.
    root: str | None = None
    #: `TextDataset`: a folder or a label file, and what detection cannot tell about it.
    path: str | None = None
    format: str | None = None
    images: str | None = None
    #: `TextDataset`: those of its labels' categories that are text. YOLO's may go by number.
    categories: tuple[str | int, ...] | str | int | None = None
    #: `Generated*`: how many images the split has.
    length: PositiveInt | None = None
    #: Whether to turn images as their EXIF orientation says. The default belongs to the format.
    exif: Literal["apply", "ignore"] | None = None
    #: Use the first so many records only.
    limit: PositiveInt | None = None
    #: The keyword arguments of a `module:Class`: the keys of its section that are not ours.
    arguments: Arguments = ()


@dataclass(frozen=True, kw_only=True)
class Part(Source):
    """One of a section's several `sources`."""

    #: How many times its images appear in an epoch. A fraction is a fresh subset each epoch.
    weight: Weight = 1.0
    #: The short side that training scales its images to, in place of the section's.
    short_size: Pixels | None = None


@dataclass(frozen=True, kw_only=True)
class Section(Source):
    """What the training and evaluation sections share."""

    #: Several sources, in place of the section's own.
    sources: tuple[Part, ...] | None = None
    #: What a broken label or an unreadable image does.
    on_error: Literal["raise", "skip"] = "raise"
    #: `auto` becomes one size for all the images when training starts. `per_image` lets each image's words choose.
    short_size: Annotated[Pixels, AUTO] | Literal["per_image"] = 736
    #: Accepted for the original's configs. Both values decode alike.
    read_type: Literal["cv2", "pil"] = "cv2"


@dataclass(frozen=True, kw_only=True)
class EvalData(Section):
    """`data.val` and `data.test`."""


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The keys of `data.train` that a `module:Class` gets in our place, if its constructor takes them.

    A pair is the range that a value is drawn from. A number means up to that much either way, so 0 is off.
    """

    #: The user's functions `(image, polygons, rng) -> (image, polygons)`, which come before our own steps.
    transforms: tuple[ImportName, ...] = ()
    #: In degrees, anticlockwise.
    rotate: _Turn | Annotated[tuple[_Angle, ...], _PAIR] = 10.0
    #: Factors of `short_size`, of the height over the width, and of the colours.
    scale: BelowOne | Annotated[tuple[_Stretch, ...], _PAIR] = (0.7, 1.3)
    aspect: BelowOne | Annotated[tuple[_Stretch, ...], _PAIR] = (0.9, 1.1)
    brightness: Fraction | Annotated[tuple[_Gain, ...], _PAIR] = 32 / 255
    saturation: Fraction | Annotated[tuple[_Gain, ...], _PAIR] = 0.5


AUGMENTATION_KEYS = tuple(field.name for field in fields(Augmentation))


@dataclass(frozen=True, kw_only=True)
class TrainData(Augmentation, Section):
    """`data.train`."""

    #: False turns off our own random steps: the image is scaled to `short_size` and its middle is cropped.
    is_transform: bool = True
    img_size: Annotated[Pixels, AUTO] = 736
    #: What smaller crops grow to for the last tenth of a run, as far as `short_size` allows.
    final_img_size: Pixels | None = None
    #: The loader fills it in from `model.detection_head.num_classes`.
    kernel_num: MapCount = 7
    min_scale: Fraction = 0.4
    #: DBNet ignores a word that is lower or narrower than this in the crop, in pixels.
    min_text_size: Count = 0
    #: Mirror half of the samples.
    flip: bool = False
    #: The share of samples that are turned by one, two or three quarters.
    quarter_turns: Fraction = 0.0
    #: The share of samples whose gamma and contrast change, and sometimes the order or the sign of their channels.
    recolour: Fraction = 0.0
    #: The share of crops that lie anywhere, and so show what is far from all text.
    random_crops: Fraction = 0.0
    #: Of the others, the share placed around one word that is not ignored. The rest are placed as in the original.
    word_crops: Fraction = 0.0
    #: Images with many words appear several times an epoch.
    weigh_by_words: bool = False
    #: The share of the images that becomes `data.val`, chosen by the seed.
    holdout: Annotated[BelowOne, AUTO] = 0.0
    #: The shares of each epoch that are made-up pages, and made-up signs on the training images.
    generated_pages: Annotated[BelowOne, AUTO] = 0.0
    generated_signs: BelowOne = 0.0
    #: A set with fewer samples than this is repeated within each epoch.
    min_epoch_size: Count = 0

    @property
    def final_crop(self) -> int:
        final = self.final_img_size or 0
        return max(self.img_size, min(final, self.short_size) if isinstance(self.short_size, int) else final)


@dataclass(frozen=True, kw_only=True)
class DataConfig(LoaderConfig):
    train: TrainData
    val: EvalData | None = None
    test: EvalData | None = None
