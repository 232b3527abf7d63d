"""From `meta-train`'s config to a learner."""

import copy
from collections import Counter
from typing import Any

import hydra
import torch
from omegaconf import DictConfig

from torchlopt import meta
from torchlopt._checks import check_count
from torchlopt.experiments.batches import epochs_per_batch
from torchlopt.experiments.launch import autocast_dtype, build, build_task, values_of
from torchlopt.learned.rule import Rule
from torchlopt.meta.estimators.full_es import WholeEpisodeEstimator
from torchlopt.tasks import ReparamWeightsFamily, TaskFamily, single_task_to_family

# Keys that do not steer the run, and so may change when it resumes.
_FREE_KEYS = ("steps", "out", "device", "threads", "progress", "log_every", "checkpoint_every", "average_over")


def identity_of(config: DictConfig) -> dict[str, Any]:
    """The part of the config that a checkpoint is tied to."""
    values = values_of(config)
    del values["evaluation"]["every"]
    # As `threads` does, it changes only the rounding.
    values["episodes"]["compile"] = False
    for section in filter(None, values["tasks"].values()):
        for task in section.values():
            task.pop("benchmark", None)
    return {str(key): value for key, value in values.items() if key not in _FREE_KEYS}


def build_families(config: DictConfig, section: str) -> dict[str, TaskFamily]:
    """The tasks under `tasks.train` or `tasks.held_out`."""
    if unknown := [key for key in config.tasks if key not in ("train", "held_out", "episodes")]:
        raise ValueError(f"tasks has the key {unknown[0]!r}. Put tasks under tasks.train or tasks.held_out.")
    built = {str(name): build_task(task, config.seed) for name, task in (config.tasks.get(section) or {}).items()}
    return {name: task if isinstance(task, TaskFamily) else single_task_to_family(task) for name, task in built.items()}


def build_learner(
    config: DictConfig, rule: Rule, device: torch.device, families: dict[str, TaskFamily]
) -> meta.SingleMachineGradientLearner:
    """One estimator for each training task and repeat, shared out among the ranks if there are several."""
    check_count("repeats", config.repeats)
    if not families:
        raise ValueError("tasks.train is empty. Put at least one named task under it.")
    if unknown := set(map(str, config.tasks.get("episodes") or ())) - families.keys():
        raise ValueError(f"tasks.episodes names {min(unknown)!r}, which is not under tasks.train. Correct the name.")
    counts = Counter(family.name for family in families.values())
    # Metrics of one name are merged, so tasks that share theirs go by their keys.
    estimators = [
        _estimator(config, _episodes_of(config, key), rule, family, key if counts[family.name] > 1 else None)
        for key, family in families.items()
        for _ in range(config.repeats)
    ]
    learner = (
        meta.DistributedGradientLearner if torch.distributed.is_initialized() else meta.SingleMachineGradientLearner
    )
    options = ("init_theta_from_path", "init_outer_state_from_path", "reset_outer_iteration", "init_seed", "frozen")
    return learner(
        rule,
        estimators,
        build(config.outer_optimizer),
        config.steps,
        device=device,
        **{key: config[key] for key in options},
    )


def _episodes_of(config: DictConfig, task: str) -> DictConfig:
    """The run's, under any that `tasks.episodes` gives this task."""
    own = {str(name): each for name, each in (config.tasks.get("episodes") or {}).items()}.get(task) or {}
    if unknown := set(own) - set(config.episodes):
        raise ValueError(f"tasks.episodes.{task} has the key {min(unknown)!r}. Use those of episodes.")
    episodes = copy.deepcopy(config.episodes)
    episodes.update(own)
    return episodes


def _estimator(
    config: DictConfig, episodes: DictConfig, rule: Rule, family: TaskFamily, name: str | None
) -> meta.GradientEstimator:
    if episodes.reparam is not None:
        family = ReparamWeightsFamily(family, episodes.reparam, tuple(episodes.reparam_range))
    lengths = meta.LogUniformLengthSchedule(episodes.min_length, episodes.max_length)
    target = hydra.utils.get_object(config.estimator._target_)
    draws_lengths = isinstance(target, type) and issubclass(target, WholeEpisodeEstimator)
    step = meta.VectorizedLOptTruncatedStep(
        family,
        rule,
        meta.NeverEndingTruncationSchedule() if draws_lengths else lengths,
        episodes.num_tasks,
        episodes.meta_loss_split,
        random_initial_iteration_offset=episodes.max_length,
        outer_data_split="train" if episodes.meta_loss_split in (None, "same_data") else episodes.meta_loss_split,
        task_name=name,
        replay=episodes.replay,
        compile=episodes.compile and episodes.replay,
        autocast=autocast_dtype(episodes.autocast, "episodes.autocast"),
        step_factor=episodes.step_factor,
        step_factor_range=episodes.step_factor_range,
        length_known_at=episodes.length_known_at,
        epochs_per_step=epochs_per_batch(family.datasets.train) if episodes.tell_epochs and family.datasets else 0.0,
    )
    return build(config.estimator, step, lengths) if draws_lengths else build(config.estimator, step)
