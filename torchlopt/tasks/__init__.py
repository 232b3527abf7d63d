"""Inner problems and their data, shared by training, meta-training and benchmarks."""

from torchlopt.tasks.base import Task, TaskFamily, single_task_to_family
from torchlopt.tasks.batches import Datasets
from torchlopt.tasks.classification import ImageData, image_mlp
from torchlopt.tasks.digits import load_digits
from torchlopt.tasks.fashion_mnist import load_fashion_mnist
from torchlopt.tasks.module_task import ModuleTask
from torchlopt.tasks.reparam import ReparamWeights, ReparamWeightsFamily

__all__ = [
    "Datasets",
    "ImageData",
    "ModuleTask",
    "ReparamWeights",
    "ReparamWeightsFamily",
    "Task",
    "TaskFamily",
    "image_mlp",
    "load_digits",
    "load_fashion_mnist",
    "single_task_to_family",
]
