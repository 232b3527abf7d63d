"""The runs of whole tiles that a rank steps, and the exchange of the blocks of rows that straddle shards."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise, product
from typing import NamedTuple

from torch import Tensor

from torchlopt._distributed import Ranks, copy_together_
from torchlopt.learned.helm.geometry import Geometry, Kind
from torchlopt.learned.helm.shards import Shard
from torchlopt.learned.tensorwise import State

# A row's step does not depend on the other rows of these.
_UNSENT = "param", "trace"
# One exchange serves a block of each of several tensors, of about this many elements in all. It bounds the buffers.
_ROUND_ELEMENTS = 2**24


class Piece(NamedTuple):
    """Whole matrices, or rows of one from the beginning of a block.

    Attributes:
        tensor: The number of its shard.
        where: The matrices and the rows that this rank holds, in its shard.
        state: Views of the shard's. A straddling block has copies, and its "grad" and "param" too.
        in_block: For a straddling block, the rows of each rank that holds some.
        counts: Whether it enters the sums over ranks. All who hold a part of a block step it, and the first counts.
    """

    tensor: int
    where: tuple[slice, slice | Tensor]
    state: State
    in_block: dict[int, slice] | None = None
    counts: bool = True


class Pieces:
    """All of a rank's pieces, of about `most` elements at most. Call `receive` before a step, and `keep` after."""

    def __init__(self, shards: list[Shard], ranks: Ranks, most: int) -> None:
        self._shards, self._ranks, self._most = shards, ranks, most
        self.all = [piece for number, shard in enumerate(shards) for piece in self._cut(number, shard)]
        # Every rank must join each exchange that any needs, so the rounds follow from the whole tensors.
        sizes = [each.geometry.block * each.geometry.columns * bool(_split_blocks(each)) for each in shards]
        rounds = [total // _ROUND_ELEMENTS for total in accumulate(sizes)]
        self._rounds: dict[int, list[Piece]] = {each: [] for each, size in zip(rounds, sizes, strict=True) if size}
        for piece in (piece for piece in self.all if piece.in_block):
            self._rounds[rounds[piece.tensor]].append(piece)

    def receive(self, params: list[Tensor], grads: list[Tensor]) -> None:
        """Fill each straddling block with the rows of all who hold a part of it."""
        for pieces in self._rounds.values():
            own, outgoing, incoming = [], defaultdict(list), defaultdict(list)
            for piece in pieces:
                assert piece.in_block is not None
                shard = self._shards[piece.tensor]
                given = {"grad": grads[piece.tensor].view(shard.shape), "param": params[piece.tensor].view(shard.shape)}
                for name, rows, block, mine in self._matrices(piece, shard.state | given):
                    own.append((mine, rows))
                    for rank in piece.in_block.keys() - {self._ranks.rank} if name not in _UNSENT else ():
                        outgoing[rank].append(mine)
                        incoming[rank].append(block[piece.in_block[rank]])
            copy_together_(own)
            self._ranks.swap_(outgoing, incoming, max((each.signals for each in self._shards), key=Tensor.element_size))

    def keep(self) -> None:
        """Take this rank's rows of the straddling blocks into its state."""
        copy_together_(
            (rows, mine)
            for piece in chain.from_iterable(self._rounds.values())
            for _, rows, _, mine in self._matrices(piece, self._shards[piece.tensor].state)
        )

    def _matrices(self, piece: Piece, entries: State) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """For each matrix in `entries`: this rank's rows in its shard, the block, and those rows in the block.

        Rows of one matrix are contiguous, as a GPU needs them to be to copy many in one launch.
        """
        assert piece.in_block is not None
        for name in sorted(entries.keys() - {"right"}):
            for at in product(*map(range, entries[name].shape[:-2])):
                block = piece.state[name][at]
                yield name, entries[name][at][piece.where[1]], block, block[piece.in_block[self._ranks.rank]]

    def _cut(self, number: int, shard: Shard) -> Iterator[Piece]:
        (matrices, rows, columns), block, me = shard.shape, shard.geometry.block, self._ranks.rank
        first, (start, stop) = shard.cuts[me], (0, rows)
        for begin in _split_blocks(shard):
            end = min(begin + block, shard.geometry.rows)
            if me not in (parts := _holders(shard.cuts, begin, end)):
                continue
            start, stop = (end - first, stop) if begin < first else (start, begin - first)
            copies = {name: _zeros_with_rows(entry, end - begin) for name, entry in shard.state.items()}
            copies |= {name: copies["trace"].new_zeros(1, end - begin, columns) for name in ("grad", "param")}
            in_block = {rank: slice(part.start - begin, part.stop - begin) for rank, part in parts.items()}
            where = slice(0, 1), slice(parts[me].start - first, parts[me].stop - first)
            yield Piece(number, where, copies | {"right": shard.state["right"]}, in_block, me == min(parts))
        most_rows = self._most // scratch_per_row(shard.geometry)
        for some in stretches(matrices, most_rows // max(rows, 1)):
            for band in stretches(max(stop - start, 0), most_rows, block):
                down = slice(start + band.start, start + band.stop)
                views = {
                    name: entry[..., some, slice(None) if name == "right" else down, :]
                    for name, entry in shard.state.items()
                }
                yield Piece(number, (some, down), views)


def scratch_per_row(geometry: Geometry) -> int:
    """What a row counts as towards a piece's size: more than its length if it is narrow, or padded to tiles."""
    _, _, rows, columns, _ = geometry
    is_padded = any(
        side > geometry.block and side % geometry.block for side in (columns, rows * (geometry.kind is Kind.MATRIX))
    )
    return max(columns * (1 + is_padded), 4 * geometry.sample, 3 * geometry.widths[0] * (geometry.kind is Kind.MATRIX))


def stretches(length: int, most: int, multiple: int = 1) -> Iterator[slice]:
    """Cut `length` into stretches of up to `most`, or else of `multiple`, that begin at its multiples."""
    step = max(most - most % multiple, multiple)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _holders(cuts: list[int], start: int, stop: int) -> dict[int, slice]:
    """The ranks that have some of the rows from `start` to `stop`, and which they have."""
    overlaps = (slice(max(begin, start), min(end, stop)) for begin, end in pairwise(cuts))
    return {rank: overlap for rank, overlap in enumerate(overlaps) if overlap.start < overlap.stop}


def _split_blocks(shard: Shard) -> list[int]:
    """The first row of each block that several ranks hold."""
    geometry = shard.geometry
    if geometry.kind < Kind.TALL or geometry.matrices > 1:
        return []
    return sorted({cut - cut % geometry.block for cut in shard.cuts if cut % geometry.block and cut < geometry.rows})


def _zeros_with_rows(entry: Tensor, rows: int) -> Tensor:
    return entry.new_zeros(*entry.shape[:-2], rows, entry.shape[-1])
