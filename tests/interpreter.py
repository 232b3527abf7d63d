"""Triton's interpreter, made quick enough for whole runs, and made to round products as tensor cores do."""

from contextlib import contextmanager
from unittest import mock

import numpy as np


def quicken():
    """It sets up the language again at every call of a function, which is most of its time. Once a launch will do."""
    from triton.runtime import interpreter

    modules, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch(function)

    def fresh_launch(self, *arguments, **keywords):
        modules.clear()
        return launch(self, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch


@contextmanager
def tensor_core_rounding():
    """A TF32 product drops the last 13 bits of its inputs. Three of them keep all but the product of the remainders."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def cut(values):
        return (np.ascontiguousarray(values).view(np.int32) & -0x2000).view(np.float32)

    def dot(self, left, right, total, precision, *_):
        a, b, product = left.data, right.data, total.data
        if precision.name == "TF32x3":
            product = product + cut(a - cut(a)) @ cut(b) + cut(a) @ cut(b - cut(b))
        return TensorHandle(product + (a @ b if precision.name == "IEEE" else cut(a) @ cut(b)), total.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_dot", dot):
        yield
