"""Inner problems and their data, shared by training, meta-training and benchmarks."""

from torchlopt.tasks.base import Task, TaskFamily, single_task_to_family
from torchlopt.tasks.batches import Datasets
from torchlopt.tasks.digits import load_digits
from torchlopt.tasks.fashion_mnist import load_fashion_mnist
from torchlopt.tasks.images import ImageData, image_autoencoder, image_convnet, image_mlp
from torchlopt.tasks.language import char_transformer
from torchlopt.tasks.module_task import ModuleTask
from torchlopt.tasks.reparam import ReparamWeights, ReparamWeightsFamily
from torchlopt.tasks.text import load_python_docs

__all__ = [
    "Datasets",
    "ImageData",
    "ModuleTask",
    "ReparamWeights",
    "ReparamWeightsFamily",
    "Task",
    "TaskFamily",
    "char_transformer",
    "image_autoencoder",
    "image_convnet",
    "image_mlp",
    "load_digits",
    "load_fashion_mnist",
    "load_python_docs",
    "single_task_to_family",
]
