"""What `record.py` has the release write. Each function fills the folder that becomes one archive."""

import torch

from tests.release import runs


def optimizers(folder):
    for name, build in runs.RUNS.items():
        model, optimizer, _ = run = build()
        runs.train(run, range(runs.STEPS_BEFORE))
        torch.save(run, folder / f"{name}.pickled.pt")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"{name}.state.pt")
        runs.train(run, range(runs.STEPS_BEFORE, runs.STEPS_BEFORE + runs.STEPS_AFTER))
        torch.save(runs.snapshot(model), folder / f"{name}.reached.pt")


ARCHIVES = {"optimizers": optimizers}
