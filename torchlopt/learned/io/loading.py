"""`load`, which tells the formats apart by their contents."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from torchlopt._files import check_stamp, first_bytes, is_safetensors, naming, open_tensor_file
from torchlopt.learned.io import files, flax, pylo
from torchlopt.learned.io.published import omitted
from torchlopt.learned.io.recognise import recognise
from torchlopt.learned.io.sources import locate
from torchlopt.learned.rule import Rule, Theta, check_theta

Source: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def load(path: Source, **settings: Any) -> tuple[Rule, Theta]:
    """Read a rule and its weights. No code in a file is ever run.

    Args:
        path: "helm-v1" or "helm-v2", which come with torchlopt; a file that `save` wrote, a flax msgpack file or
            PyLO's safetensors; a folder that holds one; or a Hugging Face id. For PyLO's VeLO, a list of both halves.
        **settings: Replace the file's settings, or supply those that a published file lacks, such as `step_mult`.
    """
    paths, is_pylo = locate(path), False
    tensors: Theta = {}
    for file_path in paths:
        with naming(file_path):
            if not is_safetensors(first_bytes(file_path, files.WEIGHTS.max_bytes)):
                tensors |= flax.read(file_path)
                continue
        with open_tensor_file(file_path, files.WEIGHTS, stamped=False) as file:
            if str((file.metadata() or {}).get("format")).startswith("torchlopt"):
                check_stamp(file, files.WEIGHTS)
                if len(paths) > 1:
                    raise ValueError("It holds a whole rule. Pass it alone.")
                return files.read(file, settings)
            tensors |= pylo.read(file)
            is_pylo = True
    with naming(paths[0]):
        name, sizes = recognise(tensors)
        known = omitted(paths[0], name, sizes, is_pylo, settings)
        rule = files.build_rule(name, {**sizes, **known.settings, **settings})
        tensors |= {key: torch.tensor(values) for key, values in known.weights.items()}
        check_theta(rule, tensors)
        files.check_values(tensors)
    return rule, {key: tensors[key] for key in rule._shapes()}
