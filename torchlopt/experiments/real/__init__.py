"""The whole runs and the GPU benchmarks. Most need the extra 'real', and none needs Hydra."""

from torchlopt.experiments.real.control import pendulum
from torchlopt.experiments.real.corpora import fortunes, python_docstrings, python_source, text_file, wordnet
from torchlopt.experiments.real.diffusion import diffusion_model, glyphs
from torchlopt.experiments.real.from_scratch import knowledge_graph, language_model, two_towers, word_vectors
from torchlopt.experiments.real.gan import image_gan
from torchlopt.experiments.real.graph import cora, first_layer_adam, graph_network
from torchlopt.experiments.real.nanogpt import character_gpt
from torchlopt.experiments.real.physics import burgers
from torchlopt.experiments.real.pretrained import decoder, encoder, encoder_decoder
from torchlopt.experiments.real.tabular import health_insurance, lecture_ratings, matrix_factorization
from torchlopt.experiments.real.vision import augmented_convnet, image_folder, image_model

__all__ = [
    "augmented_convnet",
    "burgers",
    "character_gpt",
    "cora",
    "decoder",
    "diffusion_model",
    "encoder",
    "encoder_decoder",
    "first_layer_adam",
    "fortunes",
    "glyphs",
    "graph_network",
    "health_insurance",
    "image_folder",
    "image_gan",
    "image_model",
    "knowledge_graph",
    "language_model",
    "lecture_ratings",
    "matrix_factorization",
    "pendulum",
    "python_docstrings",
    "python_source",
    "text_file",
    "two_towers",
    "word_vectors",
    "wordnet",
]
