import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import randn
from torchlopt import meta, tasks


class Drift(meta.TruncatedStep):
    """s <- s + theta for 10 steps, scored by (s - y)**2 / 2, where y is 1 until it is -7 at the last step.

    The meta-gradient is 2.5 + 38.5 * theta. Only the last step pulls s down, so truncation flips its sign.
    """

    def __init__(self, stagger=True):
        self.stagger = stagger

    def init(self, key):
        return torch.zeros((), dtype=torch.float64)

    def init_step_state(self, theta, outer_state, key):
        wait = torch.randint(10, (), generator=key) if self.stagger else 0
        return {"position": torch.zeros_like(theta), "clock": 0, "wait": wait}

    def unroll_step(self, theta, state, key, data, outer_state):
        restarts = (state["clock"] == 10) | (state["wait"] > 0)
        position = torch.where(restarts, 0, state["position"]) + theta
        clock = torch.where(restarts, 0, state["clock"]) + 1
        # While it waits, every step is an episode of its own that does not count.
        counts = state["wait"] <= 1
        loss = 0.5 * (position - torch.where(clock == 10, -7, 1)).square()
        state = {"position": position, "clock": clock, "wait": (state["wait"] - 1).clamp_min(0)}
        return state, meta.TruncatedUnrollOut(loss, (clock == 10) | ~counts, None, clock, counts)

    def meta_loss_batch(self, theta, state, key, data, outer_state):
        return state["position"]


def regression(
    make_module=lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), dtype=torch.float32, **options
):
    x = randn(40, 3, dtype=dtype)
    data, valid = (x[:30], x[:30].sum(1, keepdim=True).sin()), (x[30:], 100 + x[30:, :1])
    return tasks.ModuleTask(
        lambda: make_module().to(dtype), nn.functional.mse_loss, data, 8, valid_data=valid, **options
    )


def lopt_step(task, rule, length=5, num_tasks=3, **options):
    family = task if isinstance(task, tasks.TaskFamily) else tasks.single_task_to_family(task)
    schedule = meta.NeverEndingTruncationSchedule() if length is None else meta.ConstantTruncationSchedule(length)
    return meta.VectorizedLOptTruncatedStep(family, rule, schedule, num_tasks, **options)


def estimates(estimator, theta, count, seed=0, frozen=()):
    """`count` estimates in a row at a fixed theta, with their metrics."""
    weights, key = meta.WorkerWeights(theta, frozen=frozen), torch.Generator().manual_seed(seed)
    state, found = estimator.init_worker_state(weights, key), []
    for _ in range(count):
        found.append(estimator.compute_gradient_estimate(weights, key, state, with_summary=True))
        state = found[-1][0].unroll_state
    return found


class Operations(TorchDispatchMode):
    """Lists the operations that run, and the dtypes of the matrix products."""

    def __init__(self):
        super().__init__()
        self.names, self.products = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        if func is torch.ops.aten.bmm.default:
            self.products.add(args[0].dtype)
        return func(*args, **kwargs or {})
