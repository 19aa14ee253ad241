"""When `CudaGraphCache` records a graph, with CUDA mocked."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import torch

from hdc_venice.acceleration import cuda_graphs


class FakeCudaTensor(torch.Tensor):
    is_cuda = True


def test_graph_cache_records_once_across_threads_with_gc_paused(monkeypatch):
    mock_cuda = MagicMock()
    gc_states = []
    for name in ("device", "graph", "graph_pool_handle", "stream", "Stream", "Event", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, getattr(mock_cuda, name))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: time.sleep(0.1))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch, "autocast", mock_cuda.autocast)
    monkeypatch.setattr(cuda_graphs, "_has_free_memory", lambda: True)
    monkeypatch.setattr(cuda_graphs, "has_triton", lambda: True)

    def double_values(x):
        gc_states.append(gc.isenabled())
        return 2 * x

    graph_cache = cuda_graphs.CudaGraphCache()
    x = torch.ones(2).as_subclass(FakeCudaTensor)
    graph_cache(double_values, x)
    with ThreadPoolExecutor(3) as pool:
        assert [y.tolist() for y in pool.map(graph_cache, [double_values] * 3, [x] * 3)] == [
            [2, 2]
        ] * 3
    assert mock_cuda.CUDAGraph.call_count == 1
    assert gc_states == [True, True, False]


def test_graph_cache_does_not_record_without_foreach_copy(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cuda_graphs, "has_triton", lambda: True)
    monkeypatch.setattr(cuda_graphs, "CUDA_GRAPH_SYMBOLS", ("_removed_symbol",))
    graph_cache = cuda_graphs.CudaGraphCache()
    x = torch.ones(2).as_subclass(FakeCudaTensor)
    assert [graph_cache(torch.neg, x).tolist() for _ in range(3)] == [[-1, -1]] * 3
    assert not graph_cache.recorded
