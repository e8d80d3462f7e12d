"""The rows against what a user would pick instead on a CPU: PyTorch to train, ONNX Runtime or OpenVINO to serve."""

import statistics
import tempfile
from collections.abc import Iterator
from itertools import product

from benchmarks.speed.contest import Contender, Results, alternate, once
from benchmarks.speed.environments import peers_python
from benchmarks.speed.report import Row
from benchmarks.speed.settings import BUILD, NETWORKS, Settings

#: glibc's settings in a psenet rank. The peers gain from them too.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def steps(settings: Settings, network: str) -> Iterator[Row]:
    settings, own, python = settings.on_cpu(), NETWORKS[network], peers_python()
    size = {"network": network, "batch_size": own.batch_size, "crop": own.crop}
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        found = once(settings, Contender("training.write_network", size | {"folder": folder}))
        precisions = ["float32", *["bfloat16"] * bool(found["has_bfloat16"])]
        peaks = once(settings, Contender("pytorch.peak", {"precisions": precisions}, tuned=False, python=python))
        for precision, threads in product(precisions, settings.threads):
            ours = size | {"precision": precision, "steps": settings.repeats(own.steps)}
            theirs = {"network": network, "precision": precision, "steps": ours["steps"], "folder": folder}
            contenders = [
                Contender("training.our_step", ours),
                Contender("pytorch.step", theirs, tuned=False, python=python, environment=_KEEP_FREED_MEMORY),
            ]
            weighs = network == "resnet50" and threads == 1
            if weighs:  # keeping freed memory must not count against PyTorch
                contenders.append(Contender("pytorch.step", theirs, tuned=False, python=python))
            results = alternate(settings, own.rounds, *contenders, threads=threads)
            work = f"One step, {own.name}, {own.batch_size} x {own.crop}², {precision}, {_threads(threads)}"
            key = f"{network}_{precision}_{threads}"
            yield from _step_rows(key, work, results, threads * peaks[precision])
            if weighs:
                used, *others = (one["memory"][-1] for one in results)
                yield Row(f"memory_pytorch_{precision}", "Its peak memory", "MB", [used], "PyTorch", [min(others)], 1)


def serving(settings: Settings, network: str) -> Iterator[Row]:
    settings, own = settings.on_cpu(), NETWORKS[network]
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        once(settings, Contender("prediction.write_export", {"network": network, "folder": folder}))
        peers = [
            Contender(trial, {"folder": folder}, tuned=False, python=peers_python(), environment=_KEEP_FREED_MEMORY)
            for trial in ("serving.onnx_runtime", "serving.open_vino")
        ]
        for threads in settings.threads:
            contenders = Contender("prediction.ours", {"network": network}), *peers
            ours, onnx, vino = alternate(settings, own.rounds, *contenders, warm_up=False, threads=threads)
            work, key = f"Image to polygons, {own.name}, 736x1312, {_threads(threads)}", f"{network}_{threads}"
            yield Row(f"onnxruntime_{key}", work, "ms", ours["seconds"], "ONNX Runtime, float32", onnx["seconds"], 1)
            rival = f"OpenVINO, {'bfloat16' if vino['bfloat16'][0] else 'float32'}"
            yield Row(f"openvino_{key}", "The same", "ms", ours["seconds"], rival, vino["seconds"], 0.7)


def _step_rows(key: str, work: str, results: list[Results], peak: float) -> Iterator[Row]:
    ours, *others = results
    theirs = min(others, key=lambda one: statistics.median(one["seconds"]))
    yield Row(f"pytorch_{key}", work, "ms", ours["seconds"], "PyTorch", theirs["seconds"], 1.3)
    operations = theirs["operations"][0]
    limit = f"{operations / 1e9:.1f} GFLOP at {peak / 1e9:.0f} a second"
    yield Row(f"peak_{key}", "Its share of the matrix-product peak", "ms", ours["seconds"], limit, [operations / peak])


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"
