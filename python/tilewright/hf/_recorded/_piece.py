"""A piece of a prompt: a range of the batch's tokens, which are taken sequence after sequence.

So a piece may hold the end of one sequence and the start of the next, and a large batch does not
cut its sequences into short chunks."""

import copy
from typing import Any

import numpy as np
import torch

from ... import Bound, Weights, embedding
from .._calls import Module, Tensor
from ._binder import Workspace
from ._families import Code
from ._inputs import Prompt
from ._step import Kind, Layers


def piece_tokens(config: Any) -> int:
    """Returns the most tokens in a piece. Nothing else decides that.

    A smaller piece keeps more of its activations in cache. But each piece reads and dequantises the
    weights again, and must have jobs for all threads. So a piece is one pass of the CPU's `linear`,
    or with experts one of `moe`, since each expert sees only a few of the tokens."""
    return 4096 if getattr(config, "num_experts", 0) else 2048


class Piece(Layers):
    """Its program brings the tokens into the cache, and `finish` computes the outputs."""

    _shortest_run = 8  # A lookup of single columns takes longer than the GEMM after it.

    def __init__(
        self, code: Code, base: Module, head: Module, kind: Kind, workspace: Workspace
    ) -> None:
        super().__init__(code, base, kind, workspace)
        self._head = head
        self.width: int = self.x.shape[1] if head is None else len(head.weight)  # Of an output.
        self._ending(np.arange(1), self.x.new_empty(1, self.width))  # It may be declined.

    def _tokens(self, prompt: Prompt, first: int) -> Any:
        """Returns the sequence of each row, and its place among that sequence's new tokens."""
        return np.divmod(np.arange(first, first + self._rows), prompt.length)

    def fill(self, prompt: Prompt, first: int) -> None:
        """Sets the inputs to the batch's tokens from `first` on."""
        starts = np.arange(prompt.batch + 1) * prompt.length - first
        self.cu_seqlens[:] = starts.clip(0, self._rows)
        self.lengths[:] = prompt.cached + (self._rows - starts[:-1]).clip(0, prompt.length)
        sequences, places = map(torch.from_numpy, self._tokens(prompt, first))
        if prompt.ids is not None:
            self.ids[:] = prompt.ids[sequences, places].numpy()
        else:
            for sequence in range(int(sequences[0]), int(sequences[-1]) + 1):
                begin, end = self.cu_seqlens[sequence : sequence + 2]
                own = prompt.embeddings[sequence, begin - starts[sequence] :]
                self.residual[begin:end] = own[: end - begin]
        if prompt.positions is None:
            self.positions[:] = prompt.cached + places.numpy()
        else:
            self.positions[:] = prompt.positions[..., sequences, places].numpy()
        if self._kind.is_padded:
            is_token = prompt.mask[sequences, prompt.cached + places].bool().numpy()
            self._unpadded[:] = np.where(is_token, np.arange(self._rows), self._rows)
            self._x_and_zeros[-1] = 0
        self.update_inv_freq()

    def finish(self, prompt: Prompt, first: int, kept: int, out: Tensor) -> int:
        """Writes the outputs of the rows that are among their sequence's last `kept` to the front
        of `out`, and returns how many there are. These few calls differ from piece to piece, so
        they are not recorded."""
        rows = np.flatnonzero(self._tokens(prompt, first)[1] >= prompt.length - kept)
        for call in self._ending(rows, out[: len(rows)]) if len(rows) else ():
            call()
        return len(rows)

    def _ending(self, rows: Any, out: Tensor) -> list[Bound]:
        own, count = copy.copy(self), len(rows)
        own._calls, own._lookups, own._rows = [], {}, count
        if count < self._rows:  # The rows move to whichever buffer is free at the time.
            own._y, own.residual, own.x = self.x[:count], self._y[:count], self.residual[:count]
            own._add(embedding, rows, Weights(self._y), out=own._y)
            own._add(embedding, rows, Weights(self.residual), out=own.residual)
        own._finish(self._head, out)
        return [call for call in own._calls if isinstance(call, Bound)]
