"""The runs of whole blocks of rows that a rank whitens, and the exchange of those blocks that straddle shards."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt._distributed import Ranks
from torchlopt.learned.rules.helm.shards import Shard, holders


class Piece(NamedTuple):
    """Rows of one matrix, from the beginning of a block.

    Attributes:
        tensor: The number of its shard.
        grad: Where its gradient begins among the shard's elements, or the gradient itself if it is exchanged.
        history: (2, rows, columns).
        left: (2, rows, width).
        counts: Whether it enters the sums over ranks. All who hold a part of a block whiten it, and the first counts.
    """

    tensor: int
    grad: int | Tensor
    history: Tensor
    left: Tensor
    counts: bool


class _Straddler(NamedTuple):
    tensor: int
    # The block's gradient, momentum and direction, flat.
    buffer: Tensor
    own_in_shard: slice
    in_block: dict[int, slice]


class Pieces:
    """All of a rank's pieces. Call `receive` before whitening them, and `keep` after."""

    def __init__(self, shards: list[Shard], ranks: Ranks, block: int) -> None:
        self._shards, self._ranks = shards, ranks
        self.all: list[Piece] = []
        self._straddlers: list[_Straddler] = []
        # Every rank must join the exchange if any needs it.
        self._is_needed = False
        for number, shard in enumerate(shards):
            if shard.rows > 1:
                self._cut(number, shard, block * shard.columns)

    def receive(self, grads: list[Tensor]) -> None:
        """Fill each straddling block with the rows of all who hold a part of it."""
        if not self._is_needed:
            return
        me, dtype = (
            self._ranks.rank,
            torch.float64 if any(each.history.dtype is torch.float64 for each in self._shards) else torch.float32,
        )
        outgoing: list[list[Tensor]] = [[] for _ in range(self._ranks.size)]
        incoming: list[list[Tensor]] = [[] for _ in range(self._ranks.size)]
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for tensor, buffer, own, in_block in self._straddlers:
            mine = [grads[tensor].view(-1)[own], *self._shards[tensor].history[:, own]]
            targets += buffer[:, in_block[me]]
            sources += mine
            for rank in in_block.keys() - {me}:
                outgoing[rank] += mine[:2]
                incoming[rank] += buffer[:2, in_block[rank]]
        sent = torch.cat([grads[0].new_empty(0, dtype=dtype), *(part for parts in outgoing for part in parts)])
        sizes = ([sum(map(Tensor.numel, parts)) for parts in side] for side in (outgoing, incoming))
        received, theirs = self._ranks.all_to_all(sent, *sizes), [part for parts in incoming for part in parts]
        if targets:
            torch._foreach_copy_(targets, sources)
            torch._foreach_copy_(theirs, received.split([part.numel() for part in theirs]))

    def keep(self) -> None:
        """Take this rank's rows of the straddling blocks' new momentum and direction into its state."""
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for tensor, buffer, own, in_block in self._straddlers:
            targets += self._shards[tensor].history[:, own]
            sources += buffer[1:, in_block[self._ranks.rank]]
        if targets:
            torch._foreach_copy_(targets, sources)

    def _cut(self, number: int, shard: Shard, block_size: int) -> None:
        columns, total, me = shard.columns, shard.cuts[-1], self._ranks.rank
        first, last = shard.cuts[me : me + 2]
        split = sorted({cut - cut % block_size for cut in shard.cuts if cut % block_size and cut < total})
        self._is_needed |= bool(split)
        start, stop = first, last
        for begin in split:
            end = min(begin + block_size, total)
            if me not in (parts := holders(shard.cuts, begin, end)):
                continue
            start, stop = (end, stop) if begin < first else (start, begin)
            buffer = shard.history.new_zeros(3, end - begin)
            in_block = {rank: slice(part.start - begin, part.stop - begin) for rank, part in parts.items()}
            own = slice(parts[me].start - first, parts[me].stop - first)
            self._straddlers.append(_Straddler(number, buffer, own, in_block))
            matrices, left = buffer.unflatten(1, (-1, columns)), shard.left[:, begin // columns : end // columns]
            self.all.append(Piece(number, matrices[0], matrices[1:], left, me == min(parts)))
        if start < stop:
            history = shard.history[..., start - first : stop - first].unflatten(-1, (-1, columns))
            left = shard.left[..., start // columns : stop // columns, :]
            self.all.append(Piece(number, start - first, history, left, True))
