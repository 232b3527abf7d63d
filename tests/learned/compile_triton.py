"""Compiles every Triton program for real GPUs. It needs a process in which the interpreter is off."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchlopt.learned.rules.elementwise.cuda import passes as gpu
from torchlopt.learned.rules.elementwise.cuda import programs as gpu_programs
from torchlopt.learned.rules.features import Kind
from torchlopt.learned.rules.layers import NetworkShape

TYPES = {
    "*i64": "tensors jobs",
    "*i32": "tiles sides tasks finite taken",
    "*fp32": "sums decays means networks gains",
    "*fp64": "partials moments",
    "fp32": "grad_clip rms_eps norm_eps exp_mult",
    "i32": "networks_per_particle networks_per_tensor gains_per_particle gains_per_tensor",
}
TYPE_OF = {name: kind for kind, names in TYPES.items() for name in names.split()}
PROGRAMS = [
    *((name, {}) for name in ("check_gradients", "sum_side", "advance_side", "average_side", "join_tiles")),
    *(("accumulate", {"KIND": int(kind)}) for kind in Kind),
    *(
        ("apply", gpu.network_constants(kind, NetworkShape(size, 2, 0.001)))
        for kind, size in [(Kind.MOMENTA, gpu.MAX_HIDDEN_SIZE), (Kind.ADAFACTOR, 32), (Kind.VELO, 4)]
    ),
]

for name, constants in PROGRAMS:
    program = getattr(gpu_programs, name)
    signature = {argument: TYPE_OF.get(argument, "constexpr") for argument in program.arg_names}
    compiled = triton.compile(ASTSource(program, signature, constants), target=GPUTarget("cuda", int(sys.argv[1]), 32))
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    # The most that every GPU since sm_80 gives one program.
    assert compiled.metadata.shared <= 99 * 1024
    print(name, constants, compiled.metadata.shared)
print(f"compiled {len(PROGRAMS)}")
