"""The runner of `make gpu-check`. CI runs the real parts, at toy size."""

import sys

import pytest

from benchmarks.gpu_check import Row, run_part, table

ROW = 'print("ROW", \'["launches", "21", "at most 25", true]\', flush=True)'


@pytest.mark.parametrize(
    ("then", "failure"), [("exit(3)", "exit status 3"), ("__import__('time').sleep(60)", "stopped after 1 s")]
)
def test_the_rows_of_a_part_outlive_its_failure(then, failure):
    rows = run_part("counts", [sys.executable, "-c", f"{ROW}; {then}"], 1)
    assert rows == [Row("launches", "21", "at most 25", True), Row("counts", failure, "runs to its end", False)]
    assert [line.split()[-1] for line in table(rows).splitlines()[1:]] == ["met", "MISSED"]
