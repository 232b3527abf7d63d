"""What each of two ranks runs for `test_ranks.py`. One launch serves every case, and saves each one's outcome."""

import contextlib
import datetime
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchlopt
from tests.hosts import problem
from tests.hosts.problem import BUILDERS, OPTIMIZERS, STEPS, X, Y, loss_on, make_model, rows_of, train
from tests.kfac.forms import PLAIN, Apply, Stateless, built
from torchlopt import accumulate


def halves(steps=range(STEPS)):
    return [rows_of(step).chunk(2)[dist.get_rank()] for step in steps]


def spread(how, dtype=torch.float64):
    model = make_model(dtype)
    if how == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def plain(folder, how, name, dtype):
    model = spread(how, dtype)
    train(model, BUILDERS[name](model), halves())
    return whole(model)


def accumulated(folder, how, name):
    """Under DDP the micro-batches are unequal, none is synchronised, and one rank meets a NaN."""
    model, rank = spread(how), dist.get_rank()
    optimizer = torchlopt.MultiSteps(BUILDERS[name](model), 2, should_skip_update_fn=accumulate.skip_not_finite)
    for step in range(STEPS):
        parts = rows_of(step).split([1, 2, 2, 3] if how == "ddp" else 2)[rank::2]
        for rows, factor in [(parts[0], 1), (parts[0], torch.nan if rank else 1), (parts[1], 1)]:
            optimizer.zero_grad()
            with model.no_sync() if how == "ddp" else contextlib.nullcontext():
                (factor * (loss := loss_on(model, rows))).backward()
            optimizer.step(loss=loss, weight=len(rows))
    return whole(model)


def last_synchronised(folder, name):
    model = spread("ddp")
    optimizer = torchlopt.MultiSteps(BUILDERS[name](model), 2)
    for rows in halves():
        with model.no_sync():
            train(model, optimizer, [rows[:2]])
        train(model, optimizer, [rows[2:]])
    return whole(model)


def checkpointed(folder, how, name, k, stop, go_on=True):
    def fresh():
        model = spread(how)
        return model, torchlopt.MultiSteps(BUILDERS[name](model), k) if k > 1 else BUILDERS[name](model)

    def state_of(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    batches = [part for rows in halves() for part in rows.chunk(k)]
    train(*(first := fresh()), batches[:stop])
    first[1].zero_grad()
    dcp.save(state_of(*first), checkpoint_id=folder)
    dcp.load(state := state_of(*(second := fresh())), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for run in (first, second) if go_on else ():
        train(*run, batches[stop:])
    assert all(map(torch.equal, whole(first[0]), whole(second[0])))
    return whole(second[0])


def kfac_without_ddp(folder, multi_device):
    model = make_model()
    train(model, BUILDERS["kfac"](model, multi_device=multi_device), halves())
    return whole(model)


def kfac_under_a_static_graph(folder, name):
    """A probe from the criterion passes the node at which DDP averages its first gradients."""
    model, criterion = DistributedDataParallel(make_model(), static_graph=True), nn.MSELoss()
    optimizer = BUILDERS[name](model, loss=criterion)
    for rows in halves():

        def closure(rows=rows):
            optimizer.zero_grad()
            (loss := criterion(model(X[rows]).clone(), Y[rows])).backward()
            return loss

        optimizer.step(closure)
    return whole(model)


def kfac_with_a_nan_on_one_rank(folder):
    model = spread("ddp")
    optimizer = BUILDERS["kfac"](model)
    model(X[:4] * (torch.nan if dist.get_rank() else 1)).sum().backward()
    optimizer.step()
    train(model, optimizer, halves())
    return whole(model)


def kfac_with_a_layer_on_one_rank(folder):
    def forward(self, x):
        return self.main(x) + (self.side(x) if dist.get_rank() else 0)

    model = built(lambda: Apply(forward, main=nn.Linear(5, 3), side=nn.Linear(5, 3)))
    train(model, torchlopt.KFAC(model, loss="mse", multi_device=True), halves())
    return whole(model)


def stateless_kfac(folder, batches=None):
    form = Stateless(make_model(), "mse", PLAIN, estimation_mode="ggn_exact", multi_device=batches is None)
    for rows in batches or halves():
        form.step(X[rows], Y[rows])
    return list(form.params.values())


def hosted(folder, host, name):
    from tests.hosts.trainers import HOSTS

    options = {"strategy": "ddp", "use_distributed_sampler": False} if host == "lightning" else {}
    return HOSTS[host](name, folder, k=2, ranks=2, **options)


def hosted_in_shards(folder, host, name, saved, accumulator):
    from tests.hosts.sharded_trainers import HOSTS

    params = HOSTS[host](name, folder, saved, stop=3, **{accumulator: 2})
    return [param.full_tensor() for param in params]


def averaged_in_shards(folder, saved):
    from tests.hosts.sharded_trainers import with_hugging_face

    return [param.full_tensor() for param in with_hugging_face("use_helm", folder, saved, stop=5)]


def sparse_windows(folder, ranks=2):
    """One rank's rows are not the other's."""
    table = nn.Embedding.from_pretrained(X.clone(), freeze=False, sparse=True)
    optimizer = torchlopt.MultiSteps(torchlopt.Helm(table), 2)
    for step in range(4):
        optimizer.zero_grad()
        table(rows_of(step).chunk(ranks)[dist.get_rank() if ranks > 1 else 0]).sin().mean().backward()
        optimizer.step()
    return [table.weight]


def fitted(folder):
    """The ranks differ in the number and the sizes of their batches."""
    return problem.fitted_product([rows_of(0)[:3], rows_of(1)] if dist.get_rank() else [rows_of(0)[3:]])


SHARDABLE = ["learned", "transform"]
MATCHING = {
    **{(plain, "ddp", name, torch.float64): name for name in [*OPTIMIZERS, *problem.MORE_KFAC]},
    **{(plain, "fsdp2", n, t): n for n in [*SHARDABLE, *problem.MORE_RULES] for t in (torch.float32, torch.float64)},
    **{(accumulated, "ddp", name): name for name in [*OPTIMIZERS, "adamw"]},
    **{(accumulated, "fsdp2", name): name for name in [*SHARDABLE, "adamw"]},
    **{(last_synchronised, name): name for name in OPTIMIZERS},
    **{(checkpointed, "ddp", name, k, 3 * k): name for name in OPTIMIZERS for k in (1, 2)},
    **{(checkpointed, "fsdp2", name, k, 3): name for name in SHARDABLE for k in (1, 2)},
    **{(checkpointed, "fsdp2", name, 1, 3): name for name in ("helm", "helm2")},
    **{(kfac_under_a_static_graph, name): name for name in ("kfac", "adaptive")},
    (kfac_without_ddp, True): "kfac",
    (kfac_with_a_nan_on_one_rank,): "kfac",
}
REFUSED = {
    (plain, "fsdp2", "kfac", torch.float64): "sharded .*Use DistributedDataParallel",
    (kfac_without_ddp, None): "Pass multi_device=True",
    (checkpointed, "ddp", "transform", 2, 3, False): "Save when has_updated",
}
# Last, since a trainer may change the state of the process.
TRAINERS = ("accelerate", "hugging_face", "lightning")
SHARDED_RUNS = [
    ("helm2_with_length", "FULL", "k"),
    ("helm", "FULL", "wrapped"),
    ("helm2_with_length", "SHARDED", "k"),
    ("learned", "SHARDED", "wrapped"),
    ("transform", "FULL", "k"),
]
HOSTED = {
    **{(hosted, host, name): name for host in TRAINERS for name in OPTIMIZERS},
    **{(hosted_in_shards, host, *run): run[0] for host in TRAINERS for run in SHARDED_RUNS},
}
AVERAGED = [(averaged_in_shards, "FULL"), (averaged_in_shards, "SHARDED")]
CASES = [*MATCHING, (stateless_kfac,), (fitted,), (kfac_with_a_layer_on_one_rank,), (sparse_windows,), *REFUSED]
CASES += [*HOSTED, *AVERAGED]


def label(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    warnings.simplefilter("ignore")
    for case in CASES:
        try:
            outcome = [param.detach() for param in case[0](folder / label(case), *case[1:])]
        except Exception as error:
            if case not in REFUSED:
                raise
            outcome = str(error)
        torch.save(outcome, folder / f"{label(case)}.{dist.get_rank()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
