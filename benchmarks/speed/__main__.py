"""The benchmark's command line."""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import speed
from benchmarks.machine import describe_processor
from benchmarks.processes import ROOT
from benchmarks.speed import checkouts, commands, parts, peers
from benchmarks.speed.report import HEADER, Row, projection
from benchmarks.speed.settings import BUILD, NETWORKS, STOCK, Settings
from psenet.launcher.runtime.placement import place
from psenet.system.machine import usable_cores

#: The key of a row, and what measures it along with its neighbours.
CONTESTS = {
    **{f"stock_{network}": partial(peers.stock_steps, network=network) for network in STOCK},
    **{f"pytorch_{network}": partial(peers.steps, network=network) for network in NETWORKS},
    **{f"serving_{network}": partial(peers.serving, network=network) for network in ("ic15_cpu", "resnet50")},
    "other_step": checkouts.steps,
    "other_predict": checkouts.prediction,
    "sample": parts.samples,
    "sample_paddleocr": parts.samples,
    "step": parts.steps,
    "step_shipped": parts.steps,
    "loss": parts.loss,
    "decode": parts.decoding,
    "decode_page": parts.pages,
    "decode_linearity": parts.linearity,
    "predict": parts.prediction,
    "save": parts.saves,
    "scaling": commands.scaling,
    "scaling_ic15_cpu": commands.recipe_scaling,
    "shards": commands.shards,
    "scaling_small": commands.small_scaling,
    "help": commands.start_up,
}
#: The peers take minutes over ResNet-50 at full size.
_USUAL = [key for key in CONTESTS if key != "serving_resnet50"]
_AGAINST_OTHER = ["other_step", "other_predict"]
#: Keys that stand for several.
_GROUPS = {"models": [*(f"stock_{name}" for name in STOCK), "pytorch_ic15_cpu", "pytorch_finetune", *_AGAINST_OTHER]}
_DATA = [base / "data/ICDAR2015/Challenge4" for base in (ROOT, ROOT.parent / "shared")]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=str(speed.__doc__).splitlines()[0])
    add = parser.add_argument
    choices = [*_GROUPS, *CONTESTS]
    add("--only", nargs="+", metavar="KEY", choices=choices, default=_USUAL, help=f"of: {', '.join(choices)}")
    add("--other", metavar="CHECKOUT", type=Path, help="what ResNet-50's step and prediction are compared with")
    add("--data", metavar="DIR", type=Path, default=next(filter(Path.is_dir, _DATA), _DATA[0]), help="ICDAR 2015")
    add("--threads", nargs="+", metavar="N", type=int, default=[1, 2], help="against the peers (default: 1 2)")
    add("--quick", action="store_true", help="one round of each, to see that it runs")
    add("--cpu-time", action="store_true", help="count CPU time where that is possible, for a busy machine")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmark needs Linux, for two ranks and to keep a process on one core.")
    if not (arguments.data / "ch4_training_images").is_dir():
        parser.error(f"{arguments.data} has no ch4_training_images. Give the folder of ICDAR 2015 with --data.")
    if not all(1 <= count <= usable_cores() for count in arguments.threads):
        parser.error(f"--threads is {arguments.threads}. Give numbers from 1 to {usable_cores()}, the usable cores.")
    if arguments.other and not (arguments.other / "benchmarks/speed").is_dir():
        parser.error(f"--other is {arguments.other}, which has no benchmarks/speed. Give the root of a checkout.")
    keys = [key for name in arguments.only for key in _GROUPS.get(name, [name])]
    if not arguments.other and set(keys) & set(_AGAINST_OTHER):
        print("The rows against another checkout are left out. Give one with --other.", file=sys.stderr)
        keys = [key for key in keys if key not in _AGAINST_OTHER]

    start = time.perf_counter()
    device = place("auto", 1).device
    data = str(arguments.data.resolve())
    other = arguments.other and str(arguments.other.resolve())
    settings = Settings(data, device, arguments.cpu_time, arguments.quick, arguments.threads, other)
    BUILD.mkdir(exist_ok=True)
    print(f"{_machine(settings)}\n\n{HEADER}", flush=True)
    rows: dict[str, Row] = {}
    for contest in dict.fromkeys(CONTESTS[key] for key in keys):
        for row in contest(settings):
            print(row, flush=True)
            rows[row.key] = row
        ratios = {key: round(row.ratio, 3) for key, row in rows.items()}
        (BUILD / "bench.json").write_text(json.dumps(ratios, indent=1) + "\n")
    if sample := rows.get("sample"):
        loaders = {"psenet": sample.ours, "baseline": sample.theirs, "PaddleOCR": rows["sample_paddleocr"].theirs}
        print(f"\n{projection(loaders)}")
    print(f"\nThat took {time.perf_counter() - start:.0f} s.")


def _machine(settings: Settings) -> str:
    import paddle

    gpu = paddle.device.cuda.get_device_name() if settings.device == "gpu" else "no GPU"
    clock = "CPU time" if settings.cpu_time else "wall-clock time"
    return f"{describe_processor()}, {gpu}, Paddle {paddle.__version__}, {clock}."


if __name__ == "__main__":
    main()
