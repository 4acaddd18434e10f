"""Runs a prompt through a model's program, piece by piece.

The activations of all pieces and all calls are in one workspace, so memory does not grow with the
prompt. Only the cache and the outputs are new."""

import dataclasses
from typing import NamedTuple

import torch
from transformers import DynamicCache

from .._calls import Module, Tensor
from . import _cache
from ._inputs import Prompt, hides_keys
from ._piece import piece_tokens
from ._plan import Plan, Replay, drop_replay
from ._step import Kind


class Outputs(NamedTuple):
    out: Tensor  # The logits, or without a head the last norm's output.
    layer_inputs: list[Tensor]  # If the kind keeps hidden states.
    pieces: int


def prefill(
    model: Module, plan: Plan, kind: Kind, cache: DynamicCache, inputs: list[Tensor], kept: int
) -> Outputs:
    """Appends the tokens to the cache, and returns the outputs of each sequence's last `kept`, or
    with 0 of all. If it raises anything, `Declined` included, the cache is as it was."""
    ids, embeddings, _, mask = inputs
    batch, length = (embeddings if ids is None else ids).shape[:2]
    total, size = batch * length, piece_tokens(model.config)
    kind = dataclasses.replace(kind, rows=min(size, total), is_padded=hides_keys(mask))
    piece = plan.piece(model, kind)
    replay, cached = None, 0
    if not _cache.is_empty(cache, piece.shapes, batch):
        replay, cached = plan.find_replay(cache, piece.shapes, batch, length)
    prompt, kept = Prompt(inputs, cached, piece), min(kept or length, length)

    out, done = piece.x.new_empty(batch * kept, piece.width), 0
    layer_inputs = [x.new_empty(total, x.shape[1]) for x in piece.hidden_states]
    drop_replay(cache)  # It is put back only if the call succeeds.
    with _cache.all_or_nothing(cache, cached), torch.no_grad():
        if not cached:
            _cache.initialise(cache, piece.shapes, batch)
        replay = replay or Replay(cache, batch, cached, length)
        key_mask, program = replay.key_mask(prompt.mask), None
        for first in range(0, total, size):
            if total - first < kind.rows:  # The old program's scratch is freed first.
                program, kind = None, dataclasses.replace(kind, rows=total - first)
                piece = plan.piece(model, kind)
            program = program or piece.record(replay.buffers, key_mask)
            piece.fill(prompt, first)
            program()
            for whole, part in zip(layer_inputs, piece.hidden_states, strict=True):
                whole[first : first + size] = part
            done += piece.finish(prompt, first, kept, out[done:])
        replay.buffers.set_length(cached + length)
    plan.keep_replay(cache, replay)
    if layer_inputs:  # They have made the workspace many times as large.
        plan.forget_pieces()
    by_sequence = [x.unflatten(0, (batch, -1)) for x in (out, *layer_inputs)]
    return Outputs(by_sequence[0], by_sequence[1:], -(-total // size))
