"""The rows against what a user would pick instead on a CPU: PyTorch to train, ONNX Runtime or OpenVINO to serve."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.speed.contest import Contender, Results, alternate, once
from benchmarks.speed.environments import peers_python, torch_python
from benchmarks.speed.report import Row, describe_threads
from benchmarks.speed.settings import BUILD, NETWORKS, STOCK, Settings, precisions

#: glibc's settings in a psenet rank. The peers gain from them too.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
_STOCK_TARGETS = {"float32": 1, "bfloat16": 0.85}
_DETECTOR_TARGETS = {"float32": 1.3, "bfloat16": 1.1}


@dataclass(frozen=True)
class _Match:
    precision: str
    threads: int
    ours: Results
    pytorch: Results
    #: The lesser of its peaks as it ships and when it keeps freed memory.
    pytorch_memory: float
    plain: Results | None


def stock_steps(settings: Settings, network: str) -> Iterator[Row]:
    settings = settings.on_cpu()
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        types = precisions(once(settings, Contender("stock.write_network", {"network": network, "folder": folder})))
        arguments = {"network": network, "steps": settings.repeats(2)}
        ours = Contender("stock.our_step", arguments)
        theirs = Contender("pytorch.stock_step", arguments | {"folder": folder}, tuned=False, python=torch_python())
        plain = Contender("stock.plain_step", {"network": network}, tuned=False)
        for match in _matches(settings, 3, types, ours, theirs, plain):
            yield from _step_rows(f"stock_{network}", STOCK[network], match, _STOCK_TARGETS[match.precision])


def steps(settings: Settings, network: str) -> Iterator[Row]:
    settings, own, python = settings.on_cpu(), NETWORKS[network], torch_python()
    size = {"network": network, "batch_size": own.batch_size, "crop": own.crop}
    work = f"{own.name}, {own.batch_size} x {own.crop}²"
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        types = precisions(once(settings, Contender("training.write_network", size | {"folder": folder})))
        peaks = once(settings, Contender("pytorch.peak", {"precisions": types}, tuned=False, python=python))
        arguments = {"network": network, "steps": settings.repeats(own.steps)}
        ours = Contender("training.our_step_and_network", size | arguments)
        theirs = Contender("pytorch.step", arguments | {"folder": folder}, tuned=False, python=python)
        # ResNet-50 meets plain Paddle in `step_shipped`.
        plain = None if network == "resnet50" else Contender("training.plain_step", size, tuned=False)
        for match in _matches(settings, own.rounds, types, ours, theirs, plain):
            yield from _step_rows(f"pytorch_{network}", work, match, _DETECTOR_TARGETS[match.precision])
            yield from _network_rows(network, match, peaks[match.precision])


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
            work, key = f"Image to polygons, {own.name}, 736x1312, {describe_threads(threads)}", f"{network}_{threads}"
            yield Row(f"onnxruntime_{key}", work, "ms", ours["seconds"], "ONNX Runtime, float32", onnx["seconds"], 1)
            rival = f"OpenVINO, {'bfloat16' if vino['bfloat16'][0] else 'float32'}"
            yield Row(f"openvino_{key}", "The same", "ms", ours["seconds"], rival, vino["seconds"], 0.7)


def _matches(
    settings: Settings, rounds: int, types: list[str], ours: Contender, theirs: Contender, plain: Contender | None
) -> Iterator[_Match]:
    """At each number of threads, all contenders take turns in all types."""
    least_memory = {}
    for precision in types:  # keeping freed memory must not count against PyTorch
        (results,) = alternate(settings, 1, _in_type(theirs, precision))
        least_memory[precision] = results["memory"][-1]
    theirs = replace(theirs, environment=_KEEP_FREED_MEMORY)
    for threads in settings.threads:
        contenders = [_in_type(side, precision) for precision in types for side in (ours, theirs)]
        if plain:
            contenders.append(plain)
        results = alternate(settings, rounds, *contenders, threads=threads)
        plain_results = results.pop() if plain else None
        for precision, our_results, their_results in zip(types, results[::2], results[1::2], strict=True):
            memory = min(least_memory[precision], their_results["memory"][-1])
            yield _Match(precision, threads, our_results, their_results, memory, plain_results)


def _in_type(contender: Contender, precision: str) -> Contender:
    return replace(contender, arguments=contender.arguments | {"precision": precision})


def _step_rows(name: str, work: str, match: _Match, target: float) -> Iterator[Row]:
    key = f"{name}_{match.precision}_{match.threads}"
    work = f"One step, {work}, {match.precision}, {describe_threads(match.threads)}"
    seconds = match.ours["seconds"]
    memory = match.ours["memory"][-1:]
    yield Row(key, work, "ms", seconds, "PyTorch", match.pytorch["seconds"], target)
    if match.plain:
        yield Row(f"paddle_{key}", "The same", "ms", seconds, "plain Paddle, float32", match.plain["seconds"])
    yield Row(f"memory_{key}", "Its peak memory", "MB", memory, "PyTorch", [match.pytorch_memory], 1)
    if match.plain:
        yield Row(f"memory_paddle_{key}", "The same", "MB", memory, "plain Paddle, float32", match.plain["memory"][-1:])


def _network_rows(network: str, match: _Match, peak: float) -> Iterator[Row]:
    """`peak` is one core's operations a second."""
    key = f"{network}_{match.precision}_{match.threads}"
    seconds = match.ours["network"]
    work = "Its network alone, forward and backward"
    yield Row(f"network_{key}", work, "ms", seconds, "PyTorch", match.pytorch["network"])
    operations = match.pytorch["operations"][0]
    rate = peak * match.threads
    limit = f"{operations / 1e9:.1f} GFLOP at {rate / 1e9:.0f} a second"
    yield Row(
        f"peak_{key}", "That network's share of the matrix-product peak", "ms", seconds, limit, [operations / rate]
    )
