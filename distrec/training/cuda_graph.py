"""Capturing the forward and backward pass as a CUDA graph. Launching its kernels takes longer than running them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distrec.core import telemetry
from distrec.core.devices import iter_tensors, map_tensors
from distrec.core.errors import DistrecError

# Atomic additions in bf16 make two runs of one step differ by about 1e-3.
MAX_RELATIVE_ERROR = 0.03
# Loader threads may deliver a batch of the previous shapes after one of the new shapes.
MAX_GRAPH_COUNT = 2

type GraphFunction = Callable[[Any], tuple[Tensor, ...]]


@dataclass(frozen=True)
class CapturedGraph:
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class CudaGraphRunner:
    """Runs `function`, which must have no side effect, from one graph per set of input shapes.

    If a capture fails, or its first result differs from the eager one, it logs the cause and runs eagerly from then on.
    """

    def __init__(self, function: GraphFunction, device: torch.device) -> None:
        self.function = function
        self.device = device
        self.is_enabled = True
        self.graphs: dict[tuple[torch.Size, ...], CapturedGraph] = {}

    def __call__(self, inputs: Any) -> tuple[Tensor, ...]:
        """The outputs are valid until the next call, which may also overwrite the inputs."""
        if not self.is_enabled:
            return self.function(inputs)
        tensors = list(iter_tensors(inputs))
        shapes = tuple(tensor.shape for tensor in tensors)
        if graph := self.graphs.get(shapes):
            for static, tensor in zip(graph.inputs, tensors, strict=True):
                if static is not tensor:
                    static.copy_(tensor)
            graph.replay()
            return graph.outputs

        seed = torch.initial_seed()
        seed_device(self.device, seed)
        expected = self.function(inputs)
        try:
            graph = capture_graph(self.function, inputs, self.device)
            seed_device(self.device, seed)
            graph.replay()
            _check_outputs(graph.outputs, expected)
        except (RuntimeError, DistrecError) as error:
            self.is_enabled, self.graphs = False, {}
            cause = str(error).strip().splitlines()[0]
            telemetry.log_message(f"The CUDA graph is not used, so steps run eagerly and more slowly: {cause}")
        else:
            self.graphs = dict([*self.graphs.items(), (shapes, graph)][-MAX_GRAPH_COUNT:])
        return expected


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the generators that a step uses. A replayed graph follows them too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def capture_graph(function: GraphFunction, inputs: Any, device: torch.device) -> CapturedGraph:
    """Capture `function`, with `inputs` as the graph's static inputs."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        # Libraries allocate their workspaces at the first use of a stream, which must not be within a capture.
        function(inputs)
        stream.synchronize()
        try:
            graph, outputs = _capture_call(lambda: function(inputs))
        except RuntimeError:
            # A failed capture leaves the random generator in capture mode, and a successful one resets it.
            _capture_call(lambda: torch.rand(1, device=device))
            raise
    return CapturedGraph(graph.replay, list(iter_tensors(inputs)), map_tensors(Tensor.detach, outputs))


def _capture_call(function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    # Loader threads allocate pinned memory meanwhile, which the global mode forbids.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        outputs = function()
    except BaseException:
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return graph, outputs


def _check_outputs(actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    for index, (replayed, eager) in enumerate(zip(actual, expected, strict=True)):
        error, norm = (replayed - eager).norm().item(), eager.norm().item()
        if not error <= MAX_RELATIVE_ERROR * norm:
            raise DistrecError(f"output {index} differs from the eager step's by {error:.3g}, at a norm of {norm:.3g}")
