"""The per-element rules' passes in C++. The records packed here mirror csrc/call.h."""

import ctypes
import struct
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from torchlopt.learned.kernels import loader
from torchlopt.learned.kernels.interface import Binding
from torchlopt.learned.rules.elementwise.operands import Operand
from torchlopt.learned.rules.elementwise.passes import CeloController, ElementPasses, offsets

_TENSOR = struct.Struct("=4Q12qQ")
_CALL = struct.Struct("=2Q6q2Q3d3Q")
_CELO = struct.Struct("=6Q4q3d")
_NETWORKS = struct.Struct("=Q2qQ4qd")


class CPUPasses(ElementPasses):
    """The three passes in C++."""

    reads_verdict = True

    def __init__(self, binding: Binding, operands: Sequence[Operand], decays: Tensor, keeps_params: bool) -> None:
        super().__init__(binding, operands, decays, keeps_params)
        library, features, sizes = loader.library(), self._features, self._step_sizes.data_ptr()
        assert library is not None
        starts = offsets([count * each.geometry.sum_count for count, each in zip(self._pieces, operands, strict=True)])
        self._sum_starts, self._sums = starts[:-1], torch.empty(starts[-1], dtype=torch.float32, device="cpu")
        records = [
            _TENSOR.pack(*operand.state, *operand.storage, *operand.geometry, start, sizes + 16 * operand.row)
            for operand, start in zip(operands, self._sum_starts, strict=True)
        ]
        self._records = ctypes.create_string_buffer(b"".join(records))
        self._layout = struct.Struct(f"={2 * len(operands)}Q")
        self._addresses = ctypes.create_string_buffer(self._layout.size)
        call = _CALL.pack(
            *map(ctypes.addressof, (self._records, self._addresses)),
            *(len(operands), self._particles, features.kind, self._shape.hidden_size, self._summarises, keeps_params),
            *(self._decays.data_ptr(), self._count.data_ptr(), features.grad_clip, features.rms_eps, features.norm_eps),
            *(self._sums.data_ptr(), self.moments.data_ptr(), loader.torch_thread_team()),
        )
        self._library, self._plan = library, ctypes.c_void_p(loader.checked(library.torchlopt_plan(call) or -1))
        weakref.finalize(self, library.torchlopt_free, self._plan).atexit = False

    def sum_squares(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> bool:
        self._layout.pack_into(self._addresses, 0, *map(Tensor.data_ptr, params), *map(Tensor.data_ptr, grads))
        threads = ctypes.c_int64(torch.get_num_threads())
        return bool(loader.checked(self._library.torchlopt_sum_squares(self._plan, threads)))

    def shared_sums(self) -> list[Tensor]:
        pairs = zip(self._operands, self._sum_starts, strict=True)
        return [self._sums[start:][operand.shared_sums] for operand, start in pairs]

    def accumulate(self, taken: Tensor | bool) -> None:
        loader.checked(self._library.torchlopt_accumulate(self._plan))

    def steer_celo(self, controller: CeloController, loss: Tensor) -> None:
        rule = self._rule
        record = _CELO.pack(
            *map(Tensor.data_ptr, (*controller[:4], self.moments, controller.gains)),
            *(len(self._operands), rule.lstm_hidden_size, int(self._count), rule.use_bugged_loss_features),
            *(float(controller.num_steps), float(loss.float()), rule.step_mult),
        )
        loader.checked(self._library.torchlopt_steer_celo(record))

    def _apply(self, networks: Tensor, gains: Tensor) -> None:
        record = _NETWORKS.pack(
            *(networks.data_ptr(), networks.stride(1), networks.stride(0)),
            *(gains.data_ptr(), gains.stride(1), gains.stride(0)),
            *self._shape,
        )
        loader.checked(self._library.torchlopt_apply(self._plan, record))
