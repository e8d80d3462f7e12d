"""The VGG Image Annotator: an export or a project, with a `filename` and `regions` for each image."""

from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats.attributes import described_word, plain
from psenet.datasets.formats.json_values import entries, has_key, member, optional, parse_each, parse_json, polygon_of
from psenet.datasets.formats.labels import Format, LabelError, Reading, box, gather, image_path, number, shown
from psenet.datasets.formats.shapes import Polygon, ellipse, turned
from psenet.datasets.formats.text import read_text
from psenet.datasets.records import Instance

_CATEGORY_KEYS = ("class", "category", "type", "label")


def _read(file: File) -> Reading:
    document = dict(entries(parse_json(read_text(file))))
    for key, image in entries(document.get("_via_img_metadata", document)):
        regions = member(image, "regions")  # an object by number in the first version
        words = parse_each(regions if isinstance(regions, dict) else optional(image, "regions", list), _word, key, file)
        yield from gather(image_path(member(image, "filename")), words, file)


def _word(region: Any) -> Instance:
    polygon, own = _polygon(member(region, "shape_attributes", dict)), optional(region, "region_attributes", dict)
    names = (value for key, value in own.items() if plain(key) in _CATEGORY_KEYS and isinstance(value, str))
    return described_word(polygon, own, next(names, "").strip())


def _polygon(shape: dict[str, Any]) -> Polygon:
    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name), name) for name in names]

    match plain(str(shape.get("name"))):
        case "rect":
            x, y, width, height = numbers("x", "y", "width", "height")
            return box(x, y, x + width, y + height)
        case "polygon" | "polyline":
            xs, ys = member(shape, "all_points_x", list), member(shape, "all_points_y", list)
            if len(xs) != len(ys):
                raise LabelError(f"expected as many x as y, found {len(xs)} and {len(ys)}")
            return polygon_of([[x, y] for x, y in zip(xs, ys, strict=True)])
        case "circle":
            return ellipse(numbers("cx", "cy"), numbers("r", "r"))
        case "ellipse":
            return turned(ellipse(numbers("cx", "cy"), numbers("rx", "ry")), number(shape.get("theta", 0), "theta"))
    raise LabelError(f"expected a rect, a polygon, a circle or an ellipse, found {shown(shape.get('name'))}")


FORMAT = Format(
    name="via",
    title="VIA",
    looks_like="one JSON file with regions and their shape_attributes",
    suffixes=(".json",),
    per_image=False,
    upright=True,
    recognises=has_key("shape_attributes", "_via_settings"),
    read=_read,
)
