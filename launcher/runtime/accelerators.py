"""What differs between kinds of device."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from psenet.errors import InputError
from psenet.launcher.runtime.environment import (
    GPU_WHEEL,
    import_paddle,
    keep_freed_memory,
    paddle_version,
    warnings_passed_on,
)


class Accelerator:
    """A kind of device. As it stands it serves those that a Paddle plug-in adds, such as `npu`."""

    #: Paddle's name for the library that carries collectives.
    backend = "xccl"
    #: Whether it computes on the host's own cores and memory, and so never works ahead of Python.
    is_host = False
    #: What Paddle needs to compute on it.
    software = "the Paddle build or plug-in that fits the device and its driver"

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def selection_variable(self) -> str:
        """Lists the devices that this process may use. Paddle reads a rank's own device from it."""
        return f"FLAGS_selected_{self.name}s"

    @property
    def visibility_variable(self) -> str:
        """The one by which users hide devices."""
        return self.selection_variable

    def count(self) -> int:
        import paddle

        return int(paddle.base.core.get_custom_device_count(self.name))

    def selected(self, count: int) -> list[int]:
        """The numbers of the devices to use, of `count` that are visible."""
        listed = os.environ.get(self.selection_variable, "").split(",")
        return [int(number) for number in listed if number.strip().isdecimal()] or list(range(count))

    def describe(self, index: int) -> str:
        return f"{self.name}:{index}"

    def precisions(self) -> tuple[str, ...]:
        """The values of `train_cfg.amp` that work here. With others Paddle would warn, and go on in float32."""
        return "float16", "bfloat16"

    def fastest_precision(self) -> str | None:
        """None is float32, since Paddle cannot tell what a plug-in's device is good at."""
        return None

    def precision_for(self, build_model: Callable[[], Any]) -> str | None:
        """What `amp=auto` takes. The model is built only if the choice depends on it."""
        return self.fastest_precision()

    def emulates(self, precision: str) -> bool:
        """Whether that one of `precisions` is slower than float32 here."""
        return False

    def autocast(self, precision: str | None) -> contextlib.AbstractContextManager[Any]:
        """Within it, a forward pass computes in one of `precisions`, or in float32 for None."""
        import paddle

        return paddle.amp.auto_cast(dtype=precision) if precision else contextlib.nullcontext()

    def activate(self, index: int) -> None:
        import paddle

        os.environ[self.selection_variable] = str(index)
        with warnings_passed_on():
            with self._refusing_errors():
                paddle.set_device(f"{self.name}:{index}")
            self.check()

    def check(self) -> None:
        """Refuse the present device if it cannot compute. A card that Paddle has no kernels for may just give zeros."""
        import paddle

        with self._refusing_errors():
            found = (paddle.full([3], 2.0, "float32") * paddle.to_tensor([1, 2, 3], "float32")).sum().item()
        if found != 12:
            raise self._refusal(f"2 * (1 + 2 + 3) gave {found:g}")

    @contextlib.contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        """Paddle 3 raises this for such a card. The driver's own errors, which may pass, are of other types."""
        try:
            yield
        except RuntimeError as error:
            raise self._refusal(str(error).strip()) from error

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"Paddle {paddle_version()} cannot compute on this {self.name.upper()}: {reason}\n"
            f"Use --device cpu, or install {self.software}"
        )

    @contextlib.contextmanager
    def raising_memory_errors(self) -> Iterator[None]:
        """A plug-in's failure to allocate reads like any other of its errors, but for a line number in Paddle."""
        import paddle

        try:
            yield
        except OSError as error:
            try:
                if "CustomDevice error" in str(error):
                    paddle.empty([2**46])
            except OSError as refusal:
                if str(refusal) == str(error):
                    raise MemoryError(str(error)).with_traceback(error.__traceback__) from None
            except MemoryError:
                pass
            raise

    def configure_inference(self, config: Any, index: int) -> None:
        """Have a `paddle.inference.Config` use a device."""
        config.enable_custom_device(self.name, index)

    def tune(self, model: Any, fast_cpu: bool = True) -> Any:
        """Ready a network for this device, in place. Its parameters stay the same."""
        from psenet.models.ops import tune

        return tune(model, self.name, fast=fast_cpu)


class Cpu(Accelerator):
    backend, is_host = "gloo", True

    def precisions(self) -> tuple[str, ...]:
        from psenet.models.ops.cpu import library

        return ("bfloat16",) if library.version() else ()

    def fastest_precision(self) -> str | None:
        return next((precision for precision in self.precisions() if not self.emulates(precision)), None)

    def precision_for(self, build_model: Callable[[], Any]) -> str | None:
        from psenet.models.ops.cpu import bfloat16

        precision = self.fastest_precision()
        return precision if precision and bfloat16.suits(build_model()) else None

    def emulates(self, precision: str) -> bool:
        from psenet.models.ops import has_fast_bfloat16

        return not has_fast_bfloat16()

    def autocast(self, precision: str | None) -> contextlib.AbstractContextManager[Any]:
        from psenet.models.ops import autocast

        return autocast(precision)

    def activate(self, index: int) -> None:
        import paddle

        paddle.set_device("cpu")
        keep_freed_memory()

    def check(self) -> None:
        pass

    def configure_inference(self, config: Any, index: int) -> None:
        pass


class Gpu(Accelerator):
    backend, visibility_variable = "nccl", "CUDA_VISIBLE_DEVICES"
    software = GPU_WHEEL

    def count(self) -> int:
        import paddle

        # A GPU build imports without a GPU, so being compiled with CUDA says nothing.
        return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0

    def describe(self, index: int) -> str:
        import paddle

        return str(paddle.device.cuda.get_device_name(index))

    def precisions(self) -> tuple[str, ...]:
        import paddle

        capability = paddle.device.cuda.get_device_capability()[0]
        return tuple(name for name, needed in (("float16", 7), ("bfloat16", 8)) if capability >= needed)

    def fastest_precision(self) -> str | None:
        """Where both are as fast, bfloat16 loses no step to an overflow."""
        return next(reversed(self.precisions()), None)

    def configure_inference(self, config: Any, index: int) -> None:
        config.enable_use_gpu(256, index)


class Xpu(Accelerator):
    backend, visibility_variable = "bkcl", "XPU_VISIBLE_DEVICES"
    software = "the paddlepaddle-xpu that fits the device and its driver"

    def count(self) -> int:
        import paddle

        return paddle.base.core.get_xpu_device_count() if paddle.is_compiled_with_xpu() else 0

    def configure_inference(self, config: Any, index: int) -> None:
        config.enable_xpu()
        config.set_xpu_device_id(index)


def accelerator(name: str) -> Accelerator:
    return {"cpu": Cpu, "gpu": Gpu, "xpu": Xpu}.get(name, Accelerator)(name)


def count_devices() -> dict[str, int]:
    """How many Paddle sees of each kind besides the CPU, in the order that `auto` prefers."""
    import_paddle()
    import paddle

    names = ["gpu", "xpu", *(paddle.device.get_all_custom_device_type() or ())]
    return {name: count for name in names if (count := accelerator(name).count())}
