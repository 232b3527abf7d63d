"""The tasks of the real tier and of the GPU tier. They need the extra 'models', and no Hydra."""

from torchlopt.experiments.real.corpora import python_docstrings, python_source, text_file, wordnet
from torchlopt.experiments.real.from_scratch import knowledge_graph, language_model, two_towers, word_vectors
from torchlopt.experiments.real.pretrained import decoder, encoder, encoder_decoder
from torchlopt.experiments.real.vision import image_folder, image_model

__all__ = [
    "decoder",
    "encoder",
    "encoder_decoder",
    "image_folder",
    "image_model",
    "knowledge_graph",
    "language_model",
    "python_docstrings",
    "python_source",
    "text_file",
    "two_towers",
    "word_vectors",
    "wordnet",
]
