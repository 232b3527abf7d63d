"""What `record.py` has the release write. Each function but the last fills the folder that becomes one archive."""

import json
import re
import shutil
from functools import partial

import torch

from tests.release import commands, functional, runs, surface
from torchlopt import learned, meta


def weights(folder):
    for name, rule in runs.RULES.items():
        first = rule.init(functional.key()).items()
        # With no zero among them, every term of the rule matters.
        theta = {key: value + 0.1 * runs.pattern(value.shape, seed) for seed, (key, value) in enumerate(first)}
        learned.save(folder / f"{name}.safetensors", rule, theta, gen_id="release", step=3)
        torch.save(theta, folder / f"{name}.theta.pt")
        torch.save(rule, folder / f"{name}.rule.pt")


def optimizers(folder, builders=runs.RUNS):
    for name, build in builders.items():
        model, optimizer, _ = run = build()
        runs.train(run, range(runs.STEPS_BEFORE))
        torch.save(run, folder / f"{name}.pickled.pt")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"{name}.state.pt")
        runs.go_on(run)
        torch.save(runs.snapshot(model), folder / f"{name}.reached.pt")


def whole_runs(folder, build):
    for name, fused in (("fused", True), ("plain", False)):
        torch.save(runs.whole_run(build(fused))[1], folder / f"{name}.pt")


def stateless(folder):
    for name in functional.ESTIMATORS:
        learner = functional.learner(name)
        state = functional.outer_steps(learner, learner.init(functional.key()), functional.OUTER_STEPS_BEFORE)
        checkpoint = meta.OptCheckpoint(state, functional.CONFIG)
        meta.save_checkpoint(folder / f"{name}.safetensors", checkpoint)
        # Once a learner has run, it may hold closures that the release cannot pickle.
        torch.save((functional.learner(name), checkpoint), folder / f"{name}.pickled.pt")
        theta = learner.get_meta_params(functional.outer_steps(learner, state, functional.OUTER_STEPS_AFTER))
        torch.save(functional.flat(theta), folder / f"{name}.reached.pt")
    run = functional.kfac_steps(*functional.stateless_kfac())
    torch.save(run, folder / "kfac.pickled.pt")
    torch.save(functional.flat(functional.kfac_steps(*run)[1]), folder / "kfac.reached.pt")


def command_folders(folder):
    for name, line in commands.RESUMABLE.items():
        commands.run(folder, f"{line} steps=2")
        shutil.copytree(folder / name, later := folder / "later" / name)
        commands.run(later.parent, f"{line} steps=3")
        shutil.copy(later / "weights.safetensors", folder / f"{name}.reached.safetensors")
        shutil.rmtree(later.parent)
    for line in [*commands.TRAINING, "report runs --out released"]:
        commands.run(folder, line)
    for unread in [*folder.rglob("events.*"), folder / "released" / "report.html"]:
        unread.unlink()


def surface_json(conf):
    found = {
        "packages": {package: surface.names_in(package, ["torchlopt"]) for package in surface.PACKAGES},
        "commands": surface.command_names(),
        # The other commands take Hydra's flags, and the keys of their configs.
        "flags": {command: surface.flags_of(command) for command in ("sweep", "report", "convert")},
        "conf": {path.relative_to(conf).as_posix(): surface.config_keys(path) for path in sorted(conf.rglob("*.yaml"))},
        "targets": surface.targets_in(conf),
    }
    # One line for each name.
    return re.sub(r"\n {4,}|\n {3}(?=[}\]])", "", json.dumps(found, indent=1)) + "\n"


# By the commit that writes them.
ARCHIVES = {
    "438861e": {
        "weights": weights,
        "optimizers": optimizers,
        "helm_v1": partial(whole_runs, build=runs.helm_v1),
        "functional": stateless,
        "commands": command_folders,
    },
    "92343f0": {"helm_v2": partial(optimizers, builders=runs.HELM_V2_RUNS)},
    "e655c99": {"helm_v2_pretrained": partial(whole_runs, build=runs.pretrained_helm_v2)},
}
SURFACES = {"438861e": "surface.json", "e655c99": "surface_helm_v2.json"}
