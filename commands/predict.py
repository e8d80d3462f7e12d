"""Find the text in images and PDFs, and print, save or draw its polygons."""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from psenet.commands import options
from psenet.commands.output import notify, show, with_progress
from psenet.errors import ConfigError, DataError
from psenet.system.logs import counted, one_line

if TYPE_CHECKING:
    from psenet.detection.inference.inputs import Prediction, Source
    from psenet.detection.inference.outputs import Output

_DEFAULT_OUT = Path("outputs", "predictions")
#: Print that is legible in an image is often gone once the image has shrunk by this factor.
_GREAT_SHRINKING = 4
_KINDS_TO_SHOW = 8


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    add("images", metavar="FILE", nargs="+", help="images, PDFs, folders, or patterns such as 'scans/**/*.jpg'")
    add(
        "--out",
        metavar="DIR",
        type=options.path,
        help=f"the folder for result files; default with --draw or --format: {_DEFAULT_OUT}",
    )
    add(
        "--format",
        choices=("icdar", "labelme", "ppocrlabel"),
        help="icdar writes res_<image>.txt files; labelme and ppocrlabel write labels that you can correct in "
        "LabelMe, X-AnyLabeling or PPOCRLabel, and train on; default: icdar",
    )
    add("--lines", action="store_true", help="give lines of text in reading order, instead of words")
    add("--text", action="store_true", help="also read the text, with RapidOCR's recogniser; needs the extra `text`")
    add(
        "--crops",
        metavar="DIR",
        type=options.path,
        help="save an upright picture of each word or line, for a recogniser",
    )
    add("--draw", action="store_true", help="also save each image with its polygons drawn")
    options.add_short_size(parser)
    add("--dpi", type=int, help="the resolution to render PDF pages at; default: 200")
    add(
        "--exif",
        choices=("apply", "ignore"),
        default="apply",
        help="whether to rotate photos by their EXIF orientation, as a viewer does; default: apply",
    )
    options.add_device(parser)
    options.add_overrides(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from psenet.detection.inference.documents import DEFAULT_DPI, check_dpi
    from psenet.detection.inference.inputs import find_files, list_pages, predict_files
    from psenet.detection.inference.loading import load_model
    from psenet.detection.inference.pages import TOO_SMALL
    from psenet.detection.inference.predictor import check_short_size
    from psenet.detection.inference.recognition import Recogniser

    if arguments.short_size is not None:
        check_short_size(arguments.short_size, "--short-size")
    dpi = DEFAULT_DPI if arguments.dpi is None else arguments.dpi
    check_dpi(dpi, "--dpi")
    out = arguments.out or (_DEFAULT_OUT if arguments.draw or arguments.format else None)
    folders = [folder for folder in dict.fromkeys([out, arguments.crops]) if folder]
    paths, passed_over = find_files(arguments.images, folders)
    model = load_model(arguments.model, config=arguments.config, overrides=arguments.overrides)
    sources = list_pages(paths)
    outputs = _open_outputs(arguments, out, sources) if folders else []
    placement = model.place(arguments.device)
    recogniser = Recogniser(placement.threads) if arguments.text else None
    predictor = model.predictor(placement, arguments.short_size)

    upright = arguments.exif == "apply"
    results = predict_files(predictor, sources, upright=upright, dpi=dpi, lines=arguments.lines, recogniser=recogniser)
    done: list[Source] = []
    words = lines = shrunk = turned = 0
    for source, result in zip(with_progress(sources, "Predicting"), results, strict=True):
        if isinstance(result, str):
            notify(one_line(result))
            continue
        for output in outputs:
            output.add(result)
        if arguments.json:
            show(json.dumps(result.to_json()))
        elif not folders and recogniser and len(sources) == 1:
            show(result.page.text or "")
        elif not folders:
            show(_as_text(result, predictor.finds_lines))
        if result.page.is_incomplete:
            notify(f"{one_line(source)}: {TOO_SMALL}")
        done.append(source)
        words += len(result.page.words)
        lines += len(result.page.lines) if arguments.lines else 0
        turned += result.turned
        if isinstance(model.short_size, int):
            shrunk += min(result.page.width, result.page.height) > _GREAT_SHRINKING * model.short_size
    for output in outputs:
        output.finish()

    if done:
        found = counted(words, "line" if predictor.finds_lines else "word")
        if arguments.lines and not predictor.finds_lines:
            found += f" on {counted(lines, 'line')}"
        wrote = f" Wrote {' and '.join(map(str, folders))}." if folders else ""
        notify(f"Found {found} in {_describe(done)}.{wrote}")
    if passed_over:
        notify(_describe_passed_over(passed_over))
    if turned:
        notify(
            f"Turned {counted(turned, 'image')} by EXIF, as a viewer does. For polygons in the stored pixels, "
            "which the academic sets label, use --exif ignore."
        )
    if shrunk and not arguments.short_size:
        notify(
            f"{counted(shrunk, 'image')} shrank more than {_GREAT_SHRINKING} times, to a short side of "
            f"{model.short_size}. If small text was missed, raise --short-size, or use --short-size native or auto."
        )
    if unread := len(sources) - len(done):
        noun = "page" if any(source.page for source in sources) else "image"
        raise DataError(f"{unread:,} of {counted(len(sources), noun)} could not be read, for the reasons above.")


def _open_outputs(arguments: argparse.Namespace, out: Path | None, sources: Sequence["Source"]) -> list["Output"]:
    from psenet.detection.inference.inputs import output_names
    from psenet.detection.inference.outputs import Crops, LabelFile, LabelMeFiles, Overlays, ResultFiles, Texts

    polygons = {"labelme": LabelMeFiles, "ppocrlabel": LabelFile}.get(arguments.format, ResultFiles)
    if polygons is not ResultFiles and arguments.exif == "ignore":
        raise ConfigError("--exif is ignore, but labelling tools show pictures as a viewer does. Leave it out.")
    names = output_names(sources)
    if renamed := [source for source in sources if names[source] != source.output_name(source.path.stem)]:
        notify(
            f"{len(renamed):,} images share their names, so their outputs are named by their paths: "
            f"{one_line(renamed[0])} becomes {one_line(names[renamed[0]])}."
        )
    kinds: list[tuple[type[Output], Path | None]]
    kinds = [(polygons, out), (Overlays, out if arguments.draw else None), (Crops, arguments.crops)]
    kinds.append((Texts, out if arguments.text else None))
    return [kind(folder, names) for kind, folder in kinds if folder]


def _as_text(prediction: "Prediction", finds_lines: bool) -> str:
    noun = "line" if prediction.by_lines or finds_lines else "word"
    lines = [f"{one_line(prediction.source)}: {counted(len(prediction.detections), noun)}"]
    if prediction.has_text:
        return "\n".join([*lines, prediction.page.text or ""])
    for found in prediction.detections:
        lines.append(f"  {found.score:.3f}  " + " ".join(f"{x:.0f},{y:.0f}" for x, y in found.polygon))
    return "\n".join(lines)


def _describe(sources: Sequence["Source"]) -> str:
    pages = [source.path for source in sources if source.page]
    parts = [counted(len(sources) - len(pages), "image")] if len(sources) > len(pages) else []
    if pages:
        parts.append(f"{counted(len(pages), 'page')} of {counted(len(set(pages)), 'document')}")
    return " and ".join(parts)


def _describe_passed_over(kinds: Counter[str]) -> str:
    listed = ", ".join(f"{number:,} {one_line(kind)}" for kind, number in kinds.most_common(_KINDS_TO_SHOW))
    more = ", ..." if len(kinds) > _KINDS_TO_SHOW else ""
    return f"Passed over {counted(kinds.total(), 'other file')}: {listed}{more}."
