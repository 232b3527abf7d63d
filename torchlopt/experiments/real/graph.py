"""Kipf and Welling's graph convolutional network (2017), which labels the papers of a citation graph."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count, check_decay
from torchlopt._files import existing_file, naming
from torchlopt.experiments.real.scored import ScoredTask
from torchlopt.tasks.data.files import MAX_CLASSES, arrays_in
from torchlopt.tasks.models.losses import cross_entropy

# The split of Yang, Cohen and Salakhutdinov (2016): the first nodes train, and the next validate.
_TRAINING_NODES, _VALIDATION_NODES = 140, 500


class Graph(NamedTuple):
    """For each node its counts of words and its class; pairs of linked nodes; and the nodes to test on."""

    words: Tensor
    labels: Tensor
    edges: Tensor
    test: Tensor


def cora(path: str) -> Graph:
    """An .npz file with the four arrays of `Graph`. A link may be listed from one end or from both."""
    with naming(file := existing_file(path, "Set task.data.path to Cora's .npz file.")):
        graph = Graph(*map(torch.from_numpy, arrays_in(file, Graph._fields)))
        words, labels, edges, test = graph
        if words.ndim != 2 or labels.shape != words.shape[:1] or edges.shape[1:] != (2,) or test.ndim != 1:
            raise ValueError(
                f"Its arrays have the shapes {[tuple(each.shape) for each in graph]}. Save words as (nodes, words), "
                "labels as (nodes,), edges as (links, 2) and test as a list of nodes."
            )
        first_free = _TRAINING_NODES + _VALIDATION_NODES
        ranges = {"labels": range(MAX_CLASSES), "edges": range(len(words)), "test": range(first_free, len(words))}
        for name, allowed in ranges.items():
            values = getattr(graph, name)
            if values.is_floating_point() or not len(values) or not all(int(v) in allowed for v in values.aminmax()):
                raise ValueError(f"{name!r} must hold integers from {allowed.start} to {allowed.stop - 1}.")
        return graph


class _GraphConvolutions(nn.Module):
    """Gives the logits of the nodes that it is asked for."""

    places: Tensor
    shares: Tensor
    links: Tensor
    weights: Tensor

    def __init__(self, graph: Graph, width: int, dropout: float) -> None:
        super().__init__()
        self.shape, self.dropout = graph.words.shape, nn.Dropout(dropout)
        self.first = nn.Linear(self.shape[1], width, bias=False)
        self.second = nn.Linear(width, int(graph.labels.max()) + 1, bias=False)
        for weight in self.parameters():
            nn.init.xavier_uniform_(weight)
        loops = torch.arange(self.shape[0]).expand(2, -1)
        links = torch.cat([graph.edges.T, graph.edges.T.flip(0), loops], 1).unique(dim=1)
        shares = F.normalize(graph.words.float(), p=1).flatten()
        fixed = {"places": (places := shares.nonzero()[:, 0]), "shares": shares[places], "links": links}
        for name, tensor in (fixed | {"weights": links[0].bincount()[links].prod(0).rsqrt()[:, None]}).items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, nodes: Tensor) -> Tensor:
        # Dropout on the few words that are present is the same as on all, and far quicker.
        words = self.shares.new_zeros(self.shape.numel()).scatter_(0, self.places, self.dropout(self.shares))
        hidden = self._spread(self.first(words.view(self.shape))).relu()
        return self._spread(self.second(self.dropout(hidden)))[nodes]

    def _spread(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add_(0, self.links[0], (self.weights * x[self.links[1]]).to(x.dtype))


def graph_network(data: Graph, width: int = 16, dropout: float = 0.5, batch_size: int = _TRAINING_NODES) -> ScoredTask:
    """Two layers. With shuffle=true, each step sees all training nodes."""
    check_count("width", width)
    check_decay("dropout", dropout)
    train, valid, _ = torch.arange(len(data.words)).tensor_split([_TRAINING_NODES, _TRAINING_NODES + _VALIDATION_NODES])

    def score(model: _GraphConvolutions) -> dict[str, Tensor]:
        logits = model(torch.arange(len(data.words), device=model.links.device)).float().cpu()
        right = (logits[data.test].argmax(1) == data.labels[data.test]).double()
        return {"valid_loss": cross_entropy(logits[valid], data.labels[valid]), "test_accuracy": right.mean()}

    make = functools.partial(_GraphConvolutions, data, width, dropout)
    return ScoredTask(make, cross_entropy, (train, data.labels[train]), batch_size, score, name="cora_gcn")


def first_layer_adam(model: nn.Module, lr: float, weight_decay: float) -> torch.optim.Adam:
    """The paper's optimizer: Adam, with an L2 penalty on the first layer alone."""
    first, *others = model.parameters()
    groups: list[dict[str, Any]] = [{"params": [first], "weight_decay": weight_decay}, {"params": others}]
    return torch.optim.Adam(groups, lr)
