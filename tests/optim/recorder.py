"""Stand-ins for a GPU: a recording of operations that replays as a CUDA graph does, and a count of them."""

import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchlopt import _cuda_graph
from torchlopt._tree import tree_leaves, tree_map


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def pretend_to_capture():
    return mock.patch.object(_cuda_graph, "is_capturing", return_value=True)


class Recording(TorchDispatchMode):
    """Keeps each operation with the memory that it read and wrote. A replay runs no other Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "the host read a value"
        result = func(*args, **kwargs or {})
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            frozen = tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, (args, kwargs or {}, result))
            self.calls.append((func, *frozen))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tensors_in(result), tensors_in(func(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture(work, device):
    """Warm `work` up, and return its graph: a real one on a GPU. Either may have changed what `work` changes."""
    if device.type != "cuda":
        # As on a device, no value is read in here.
        with Recording():
            work()
        with pretend_to_capture(), Recording() as recording:
            work()
        return recording
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
        work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        work()
    return graph


class Ledger(TorchDispatchMode):
    """Counts the operations that compute, their dtypes, the most bytes that they held, and copies from the host."""

    def __init__(self):
        super().__init__()
        self.operations, self.dtypes, self.peak_bytes, self.uploads = 0, set(), 0, 0
        self._held = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and tensors_in((args, result)):
            self.operations += "empty" not in func.__name__
            self.uploads += "copy" in func.__name__ and len({each.is_cpu for each in tensors_in((args, result))}) > 1
            given = {tensor.untyped_storage()._cdata for tensor in tensors_in((args, kwargs))}
            for tensor in tensors_in(result):
                self.dtypes.add((tensor.device.type, tensor.dtype))
                if (storage := tensor.untyped_storage())._cdata not in given:
                    self._held[storage] = storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, sum(self._held.values()))
        return result
