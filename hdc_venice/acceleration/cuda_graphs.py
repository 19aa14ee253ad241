"""Recording and replaying CUDA graphs.

With small batches, a GPU mostly idles while Python launches the next small kernel. A graph launches
all kernels in one call.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from hdc_venice.acceleration.probes import CUDA_GRAPH_SYMBOLS, has_torch_symbols
from hdc_venice.ops.triton_support import has_triton
from hdc_venice.utils.gc import pause_gc

MAX_GRAPHS = 64  # Per cache. Calls with further shapes run without a graph.
# Another graph is recorded only if the available memory exceeds this multiple of the peak allocated
# memory.
_MIN_MEMORY_RATIO = 2.5
_LOCK = threading.RLock()  # torch records one graph at a time, and a graph has one set of buffers.


class _RecordedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # The static buffers that a replay reads.
    outputs: list[Tensor]  # The static buffers that a replay overwrites.
    output_spec: TreeSpec


class CudaGraphCache(nn.Module):
    """`cache(function, *arguments)` computes `function(*arguments)`, which returns nested tensors.

    On a GPU, the second call with the same shapes is recorded, and later calls are replayed. So
    `function` must not read tensor values on the CPU, and every other tensor that it uses must
    keep its address. As a submodule, the cache is cleared when its parent is moved or loaded.
    """

    def __init__(self, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self._called_keys: set[Hashable] = set()
        self.recorded: dict[Hashable, _RecordedGraph] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaGraphCache, (self.enabled,)

    def _apply(self, *_: Any, **__: Any) -> "CudaGraphCache":
        self._clear_graphs()
        return self

    def _load_from_state_dict(self, *_: Any) -> None:
        self._clear_graphs()

    def _clear_graphs(self) -> None:
        with _LOCK:  # Destroying a graph breaks a recording that is in progress.
            self.recorded.clear()

    def forward[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        if not self.enabled or torch.compiler.is_compiling():
            return function(*arguments)
        leaves, input_spec = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not all(x.is_cuda for x in tensors) or torch.cuda.is_current_stream_capturing():
            return function(*arguments)
        # Without Triton, the reference operators read tensor values, which a graph cannot do.
        if not has_triton() or not has_torch_symbols(*CUDA_GRAPH_SYMBOLS):
            return function(*arguments)
        key = (
            function.__name__,
            self.training,
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            *((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves),
        )
        # Look the key up under the lock. If two threads recorded the same key, replacing the first
        # graph would free memory that is still in use.
        with _LOCK, torch.cuda.device(tensors[0].device):
            if key in self.recorded:
                return self._replay_graph(self.recorded[key], tensors)
            if key in self._called_keys and len(self.recorded) < MAX_GRAPHS and _has_free_memory():
                return self._record_graph(key, function, leaves, input_spec)
        self._called_keys.add(key)
        return function(*arguments)

    def _record_graph[Result](
        self,
        key: Hashable,
        function: Callable[..., Result],
        leaves: list[Any],
        input_spec: TreeSpec,
    ) -> Result:
        # Disable autocast's cache: the casts in it would be freed while the graph still reads them.
        is_autocast_enabled = torch.is_autocast_enabled("cuda")
        with torch.autocast("cuda", enabled=is_autocast_enabled, cache_enabled=False):
            torch.clear_autocast_cache()
            if not self.recorded:
                # The graphs never run concurrently, so they can share one memory pool.
                self._pool = torch.cuda.graph_pool_handle()
                self._stream = torch.cuda.Stream()
                self._replay_finished = torch.cuda.Event()
            static_leaves = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
            arguments = tree_unflatten(static_leaves, input_spec)
            graph = torch.cuda.CUDAGraph()
            # Recording executes nothing. This warm-up run computes the result, and initializes the
            # CUDA libraries for the stream.
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                result = function(*arguments)
            # The garbage collector could destroy another graph during the recording.
            recording = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
            with pause_gc(), recording:
                outputs, output_spec = tree_flatten(function(*arguments))
            inputs = [x for x in static_leaves if isinstance(x, Tensor)]
            self.recorded[key] = _RecordedGraph(graph, inputs, outputs, output_spec)
            return _clone_outputs(*tree_flatten(result))

    def _replay_graph(self, recorded: _RecordedGraph, tensors: list[Tensor]) -> Any:
        self._replay_finished.wait()  # The previous caller may have used another stream.
        torch._foreach_copy_(recorded.inputs, tensors)
        recorded.graph.replay()
        result = _clone_outputs(recorded.outputs, recorded.output_spec)
        self._replay_finished.record()
        return result


def _clone_outputs(outputs: list[Tensor], output_spec: TreeSpec) -> Any:
    return tree_unflatten([output.clone() for output in outputs], output_spec)


def _has_free_memory() -> bool:
    """Return whether there is enough GPU memory to record another graph.

    Graphs never release their memory pool, so calls without a graph need additional memory.
    """
    free_bytes, _ = torch.cuda.mem_get_info()
    available_bytes = free_bytes + torch.cuda.memory_reserved()
    return available_bytes > _MIN_MEMORY_RATIO * torch.cuda.max_memory_allocated()
