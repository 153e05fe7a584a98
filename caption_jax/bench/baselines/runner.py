"""Runs a PyTorch baseline in each execution mode, and selects the fastest."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from caption_jax.bench.baselines.layers import Tensors
from caption_jax.bench.cases import Case
from caption_jax.bench.runner import ARRAYS_FILE, MATMUL_SIZES, SETTINGS_FILE, measure_matmul_rate
from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import read_json
from caption_jax.runtime.allocator import configure_allocator

_MAX_ROUNDS_PER_MODE = 3
_TIME_BUDGET_SECONDS_PER_MODE = 3

Step = Callable[[], Tensor | None]


class TorchRunner:
    """The `Runner` of a PyTorch baseline. Its modes are eager and compiled, and on a GPU each also as CUDA graphs.

    Args:
        case: The case to run.
        input_directory: The directory that `JaxRunner.write_inputs` wrote.

    Raises:
        UserError: If PyTorch cannot use the device that JAX uses.
    """

    def __init__(self, case: Case, input_directory: Path) -> None:
        configure_allocator()
        self.case = case
        self.settings = read_json(input_directory / SETTINGS_FILE)
        self.on_gpu = self.settings["platform"] == "gpu"
        if self.settings["platform"] != "cpu" and not (self.on_gpu and torch.cuda.is_available()):
            raise UserError(
                f"PyTorch cannot use the {self.settings['device']}. Install a build for it, or set JAX_PLATFORMS=cpu."
            )
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        if self.on_gpu:
            # Both frameworks compute float32 at full precision, so TF32 is off.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cudnn.benchmark = True
            # A graph cannot be captured on the default stream, and autograd runs each op on its original stream.
            torch.cuda.set_stream(torch.cuda.Stream())
        self.arrays = load_file(input_directory / ARRAYS_FILE, self.device.type)
        self.variables = self._select_arrays("variables/")
        self.expected = self._select_arrays("expected/")
        self.dtype = torch.float32
        self._steps_by_mode: dict[str, list[Step]] = {}
        self._mode = "eager"
        self._failure_notes: list[str] = []

    def _select_arrays(self, prefix: str) -> Tensors:
        return {path.removeprefix(prefix): tensor for path, tensor in self.arrays.items() if path.startswith(prefix)}

    def set_dtype(self, dtype: torch.dtype) -> None:
        """Cast the weights and inputs.

        Args:
            dtype: The compute dtype.
        """
        self.dtype = dtype

    def find_mismatch(self) -> str | None:
        """Return a description of how the results differ from JAX's, or `None` if they agree."""
        raise NotImplementedError

    def list_compile_targets(self) -> list[tuple[Any, str]]:
        """Return the functions to pass to `torch.compile`, each as an object and an attribute name."""
        raise NotImplementedError

    def list_steps(self) -> list[Step]:
        """Return the calls of one round. Each returns the tensor that the host needs, if any."""
        raise NotImplementedError

    def run_rounds(self, round_count: int) -> None:
        """See `Runner.run_rounds`."""
        for step in self._steps_by_mode[self._mode] * round_count:
            if (result := step()) is not None:
                result.to("cpu", non_blocking=True)
        if self.on_gpu:
            torch.cuda.synchronize()

    def _time_mode(self, mode: str) -> float:
        """Return the duration, in seconds, of the fastest of a few rounds."""
        self._set_mode(mode)
        durations: list[float] = []
        while len(durations) < _MAX_ROUNDS_PER_MODE and sum(durations) < _TIME_BUDGET_SECONDS_PER_MODE:
            start_time = time.perf_counter()
            self.run_rounds(1)
            durations.append(time.perf_counter() - start_time)
        return min(durations)

    def _set_mode(self, mode: str) -> None:
        self._mode = mode
        functions = self._functions_by_mode[mode.removesuffix(" graph")]
        for (owner, name), function in zip(self.list_compile_targets(), functions, strict=True):
            setattr(owner, name, function)

    def _add_mode(self, mode: str, build_steps: Callable[[], list[Step]]) -> None:
        """Run one round in `mode`. A mode that fails is left out, and is named in the row."""
        self._set_mode(mode)
        try:
            self._steps_by_mode[mode] = build_steps()
            self.run_rounds(1)
        except RuntimeError as error:
            self._steps_by_mode.pop(mode, None)
            console.log_warning(
                f"PyTorch's mode '{mode}' failed for {self.case.model} {self.case.task}: {error!s:.500}"
            )
            self._failure_notes.append(f"; {mode} failed with {type(error).__name__}")

    def compile_steps(self) -> None:
        """See `Runner.compile_steps`. The eager round also counts floating-point operations."""
        self.set_dtype(getattr(torch, self.settings["precision"]))
        functions = [getattr(owner, name) for owner, name in self.list_compile_targets()]
        self._functions_by_mode = {"eager": functions, "compiled": [torch.compile(function) for function in functions]}
        self._steps_by_mode = {"eager": self.list_steps()}
        with FlopCounterMode(display=False) as counter:
            self.run_rounds(1)
        self._flop_count = counter.get_total_flops()
        if not self.case.quick:
            self._add_mode("compiled", self.list_steps)
        if self.on_gpu:
            for mode in list(self._steps_by_mode):
                self._add_mode(f"{mode} graph", lambda: _capture_graphs(self.list_steps()))
            torch.cuda.empty_cache()

    def prepare_timing(self) -> dict[str, Any]:
        """Select the fastest mode, and return its name, each mode's seconds per round, and the FLOPs per round."""
        seconds_by_mode = {mode: self._time_mode(mode) for mode in self._steps_by_mode}
        fastest_mode = min(seconds_by_mode, key=seconds_by_mode.__getitem__)
        self._set_mode(fastest_mode)
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        return {
            "torch_mode": fastest_mode + "".join(self._failure_notes),
            "torch_mode_seconds": seconds_by_mode,
            "flop_count": self._flop_count,
        }

    def write_profile(self, directory: Path) -> None:
        """See `Runner.write_profile`. The file is a Chrome trace, `torch.json`."""
        with torch.profiler.profile() as profile:
            self.run_rounds(1)
        profile.export_chrome_trace(str(directory / "torch.json"))

    def measure_matmul_rate(self) -> float:
        """See `Runner.measure_matmul_rate`."""
        size = MATMUL_SIZES[self.settings["platform"]]
        matrix = torch.ones(size, size, dtype=getattr(torch, self.settings["precision"]), device=self.device)
        return measure_matmul_rate(lambda: (matrix @ matrix)[0, 0].item(), size)

    def get_device_peak_bytes(self) -> int | None:
        """See `Runner.get_device_peak_bytes`."""
        return torch.cuda.max_memory_reserved() if self.on_gpu else None


def _capture_graphs(steps: list[Step]) -> list[Step]:
    """Capture each step as one CUDA graph. The graphs share memory, so they must be replayed in order."""
    pool = torch.cuda.graph_pool_handle()

    def capture_step(step: Step) -> Step:
        # Compilation, autotuning and lazy initialization must happen before the capture.
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, torch.cuda.current_stream()):
            result = step()

        def replay_graph() -> Tensor | None:
            graph.replay()
            return result

        return replay_graph

    return list(map(capture_step, steps))
