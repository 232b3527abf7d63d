"""What reaches into another library's internals, or patches it for a while. Each item says why it must."""

import argparse
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

Function = TypeVar("Function", bound=Callable[..., Any])

# `torch.compiler.disable` would import Dynamo, which takes seconds, as soon as it decorates.
runs_eagerly = torch._disable_dynamo
# No public check of a tensor runs inside a CUDA graph.
assert_on_device = torch._assert_async
# `torch.func` does not tell whether a tensor is under `vmap`.
is_batched = torch._C._functorch.is_batchedtensor
# Autograd may give a gradient that is all zeros and has no memory, and no public method tells.
is_zero_tensor = Tensor._is_zerotensor
# Only this form of attention returns its weights, to which a dropout that `vmap` can batch is then applied.
attention_with_weights = torch.ops.aten._scaled_dot_product_attention_math
# What `F.grouped_mm` calls, and so what a `TorchFunctionMode` sees.
grouped_mm = torch._grouped_mm
# The library that torch's own OpenMP runtime can be found through.
TORCH_LIBRARY = torch._C.__file__
_PROBING = "torchlopt.kfac.probing"


def is_dispatch_mode_active() -> bool:
    """Whether anything, such as a tracer, intercepts operations. torch has no public getter."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_under_make_fx() -> bool:
    """`torch.compiler.is_compiling` is false there."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory. `data_ptr` is 0 for all empty tensors and on the meta device."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place. `increment_version` is public, but no getter is."""
    return tensor._version


def shard_offsets(tensor: Any) -> torch.Size:
    """Where this rank's part of a DTensor begins. Only the hook for distributed checkpoints tells."""
    return tensor.__create_chunk_list__()[0].offsets


def mps_generator() -> torch.Generator:
    """`torch.mps` has no `default_generators`."""
    return torch.mps._get_default_mps_generator()


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """No public product goes to oneDNN in float32."""
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@contextmanager
def no_fused_recurrent_kernels() -> Iterator[None]:
    """The backends' flags() would reset the user's other flags, and raises once fp32_precision has been set."""
    mkldnn, cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch._C._set_cudnn_enabled(cudnn)


def compile_graph(graph: torch.fx.GraphModule, examples: list[Any], options: dict[str, Any]) -> Any:
    """Inductor alone. `torch.compile` would trace the graph again, and check its guards at every call."""
    import torch._inductor

    return torch._inductor.compile(graph, examples, options)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give a module or a class another attribute, for all threads, until the block ends."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def pretend_to_compile() -> AbstractContextManager[None]:
    """Hugging Face's models branch on their masks, which `vmap` refuses, unless they think that they are traced."""
    return patched(torch.compiler, "is_compiling", lambda: True)


def around_capture_end(
    hook: Callable[[Any, Callable[..., None]], None],
) -> AbstractContextManager[None]:
    """`hook(graph, capture_end)` runs in place of `capture_end`, for which torch has no hook.

    The first micro-step in a capture cannot know whether the rest of its window will follow.
    """
    capture_end = torch.cuda.CUDAGraph.capture_end
    return patched(torch.cuda.CUDAGraph, "capture_end", lambda graph: hook(graph, capture_end))


def is_read_by_grad_scaler() -> bool:
    """For the property `_step_supports_amp_scaling`, which two libraries read in different senses.

    Unless it is true, a GradScaler does not call `step` on overflow. If it is true, Lightning refuses to clip.
    """
    return any(isinstance(frame.f_locals.get("self"), torch.amp.GradScaler) for frame in _readers())


def is_read_to_unflatten() -> bool:
    """For the properties `state` and `param_groups`.

    `torch.distributed.checkpoint` silently drops the keys of a flattened state dict that it does not find in them,
    and calls no method first. All other readers must get the inner optimizer's own dicts, which they may change.
    """
    return any(frame.f_code.co_name == "_unflatten_optim_state_dict" for frame in _readers())


def calling_trainer() -> Any:
    """The Hugging Face `Trainer` that is building an optimizer, or None. It does not pass on its settings."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "create_optimizer")
    return next((own for frame in frames if isinstance(own := frame.f_locals.get("self"), trainer_class)), None)


def takes_lightnings_parameters(init: Function) -> Function:
    """For a constructor that needs the `model`. Lightning's CLI passes only its `parameters()`, and `model=None`."""

    @functools.wraps(init)
    def with_module(self: Any, *args: Any, **keywords: Any) -> None:
        frame = getattr(args[0], "gi_frame", None) if args else None
        module = frame.f_locals.get("self") if frame and frame.f_code is nn.Module.parameters.__code__ else None
        if hasattr(module, "training_step"):
            args, _ = (module, *args[1:]), keywords.pop("model", None)
        init(self, *args, **keywords)

    return cast(Function, with_module)


@contextmanager
def hydras_parser() -> Iterator[argparse.ArgumentParser]:
    """Only its own parser can tell an override from a flag's value, and Hydra does not export it.

    Python 3.14 refuses one of its help strings, so that check, which the class inherits, is hidden meanwhile.
    """
    parser_class: Any = argparse.ArgumentParser
    parser_class._check_help = lambda *_: None
    try:
        yield importlib.import_module("hydra._internal.utils").get_args_parser()
    finally:
        del parser_class._check_help


def _readers() -> list[FrameType]:
    """The frame that reads a property, and its caller, since it may be a wrapper such as Accelerate's."""
    # Past this function, the one above and the property.
    reader = sys._getframe(2).f_back
    return [frame for frame in (reader, reader and reader.f_back) if frame is not None]


# K-FAC measures curvature inside the user's own forward and backward passes, for which torch has no public hooks.


def backward_id() -> int:
    """What tells the running backward pass from all others."""
    return torch._C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Node:
    """The node whose hook is being called."""
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    """Each thread numbers its nodes in the order in which it makes them."""
    return torch.autograd._get_sequence_nr()


def is_made_since(tensor: Tensor, node_number: int) -> bool:
    """Whether `tensor` was computed after `next_node_number` gave that number."""
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= node_number


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose `.grad` this node writes."""
    return getattr(node, "variable", None)


def is_cast(node: Any) -> bool:
    """Whether `Tensor.to` made this node."""
    return type(node).__name__ == "ToCopyBackward0"


def is_sigmoid(node: Any) -> bool:
    """Whether a sigmoid made this node."""
    return type(node).__name__ == "SigmoidBackward0"


def is_reentrant_checkpoint(node: Any) -> bool:
    """Whether this node runs a backward pass of its own, which `torch.autograd.grad` cannot enter."""
    return type(node).__name__ == "CheckpointFunctionBackward"


def running_ddp(model: nn.Module) -> DistributedDataParallel | None:
    """The wrapper around `model` whose forward pass is running."""
    # All threads share this attribute.
    ddp = DistributedDataParallel._active_ddp_module
    return ddp if ddp is not None and any(module is model for module in ddp.modules()) else None


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made this copy of a module."""
    return getattr(module, "_is_replica", False)


def is_flat_parameter(param: Tensor) -> bool:
    """Whether FullyShardedDataParallel packed layers into this vector."""
    return getattr(param, "_is_flat_param", False)


def compiled_only_inline(function: Function) -> Function:
    """`torch.compile` traces `function` as a part of its caller, and never starts a graph at it."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    )
    return function


# Sets what compiles this thread's next frames, if anything, and returns what did.
set_compiler: Any = torch._C._dynamo.eval_frame.set_eval_frame


def call_through(module: Any, around: Callable[[Any], Any], until: ExitStack) -> None:
    """Make `module(...)` call `around(its own call)`, unless it is compiled in place. Copies of it are unchanged."""
    if module._compiled_call_impl is None:
        module._compiled_call_impl = relay = around(module._call_impl)
        until.callback(lambda: module._compiled_call_impl is relay and vars(module).pop("_compiled_call_impl"))


def is_checkpointing() -> bool:
    """Whether what runs now may be run again in the backward pass, and must then save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def no_donated_buffers() -> AbstractContextManager[None]:
    """What is compiled in here can be backpropagated twice: its backward pass does not overwrite what it saved."""
    return torch._functorch.config.patch(donated_buffer=False)


@contextmanager
def extra_backward(nodes: Iterable[Any]) -> Iterator[None]:
    """Backward passes through `nodes` in here leave them ready for the user's."""
    waiting = set()
    for node in nodes:
        kind = type(node).__name__
        if kind == "CompiledFunctionBackward":
            # Under `no_donated_buffers` this is left at None, which torch's own check takes for a donation.
            metadata = getattr(node._forward_cls, "metadata", None)
            if getattr(metadata, "bw_donated_idxs", []) is None:
                metadata.bw_donated_idxs = []  # type: ignore[union-attr]
        elif kind == "_DDPSinkBackward":
            ddp = node.ddp_weakref()
            if ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued:
                waiting.add(ddp)
    # A static graph averages its first gradients at the end of whichever pass reaches the sink first.
    for ddp in waiting:
        ddp._static_graph_delay_allreduce_enqueued = True
    try:
        yield
    finally:
        for ddp in waiting:
            ddp._static_graph_delay_allreduce_enqueued = False


@contextmanager
def probing() -> Iterator[None]:
    """Mark the backward passes that a hook starts in here.

    The engine carries this mark with each pass. A `threading.local` would not do, since the passes of all threads
    take turns on one worker thread for each GPU.
    """
    before = is_probing()
    torch._C._stash_obj_in_tls(_PROBING, True)
    try:
        yield
    finally:
        torch._C._stash_obj_in_tls(_PROBING, before)


def is_probing() -> bool:
    """Whether the running backward pass was started under `probing`."""
    return torch._C._is_key_in_tls(_PROBING) and torch._C._get_obj_in_tls(_PROBING)
