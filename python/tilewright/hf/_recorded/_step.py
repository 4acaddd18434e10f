"""Binds the ops of a model, for a decode step or for a piece of a prompt.

    residual = embedding(ids)
    for each layer:
        x = add_rmsnorm(y, residual);  y = attention or GDN of x
        x = add_rmsnorm(y, residual);  y = MLP or MoE of x
    x = add_rmsnorm(y, residual);  logits = linear(x);  choices = sample(logits)

All layers share the activations' buffers. The calls that touch a cache are bound for each cache,
and the others only once."""

import contextlib
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ... import (
    Bound,
    Context,
    Experts,
    Program,
    UnsupportedError,
    Weights,
    add_rmsnorm,
    attention,
    embedding,
    gdn_layer,
    glu,
    linear,
    moe,
    moe_route,
    output_gate,
    qk_rope,
    rmsnorm,
    sample,
)
from .._calls import DTYPES, Declined, Module, Tensor
from .._layers import _attention, _dense, _gdn, _moe, _router
from .._layers._split import SPLIT, experts_of
from .._layers._swap import stock_class
from .._packed import column_order, handle
from ._binder import Binder, Workspace, expect, follows, patched
from ._cache import Buffers, Shapes
from ._families import Code


@dataclass(frozen=True)
class Kind:
    """What distinguishes one model's steps from each other."""

    batch: int
    takes_ids: bool  # Otherwise it starts from embeddings.
    keeps_hidden_states: bool
    context: Context
    rows: int = 0  # The tokens in a piece of a prompt, or 0 for a decode step.
    is_padded: bool = False  # Whether a prompt's mask hides any key.


class StepProgram(Program):
    """A program whose arrays are private, or are in a `Watch` that is asked before a replay. So
    its calls take no holds, and a replay checks nothing. `statuses` gets the C library's status."""

    def __init__(self, calls: list[Bound], *, context: Context) -> None:
        super().__init__(calls, context=context)
        self.statuses: list[int] = []

    def _find_arrays(self) -> None:
        pass

    def _check_memory(self) -> None:
        pass

    def _replay(self, function: Any, *arguments: Any) -> None:
        # KeyboardInterrupt cannot come between the call and this record of it.
        self.statuses.extend(itertools.starmap(function, [(self._handle, None, *arguments)]))
        if status := self.statuses[-1]:
            cause = self._failure(status)
            if not str(cause).startswith(f"op {len(self) - 1} (sample)"):  # It refuses NaN.
                raise cause


def _sections(rotary: Module) -> tuple[int, int, int]:
    """Returns how many frequencies each position gets. transformers lets the sections overrun."""
    count = len(rotary.inv_freq)
    height, width = (len(range(count)[i : 3 * rotary.mrope_section[i] : 3]) for i in (1, 2))
    return count - height - width, height, width


class Layers(Binder):
    """The calls up to the last layer's attention or GDN, after which the cache has the tokens.
    `_finish` binds the rest, which only the tokens with an output need.

    The inputs are `ids` or `residual`, `positions`, `lengths`, `cu_seqlens` and `inv_freq`.
    `indices` is the ids, lengths and positions. `hidden_states` has each layer's input, if those
    are kept."""

    def __init__(self, code: Code, base: Module, kind: Kind, workspace: Workspace) -> None:
        table = expect(base.embed_tokens, torch.nn.Embedding)
        dtype, size, rows = table.weight.dtype, table.weight.shape[1], kind.rows or kind.batch
        if dtype not in DTYPES:
            raise Declined(f"its weights are {dtype}")
        super().__init__(workspace, rows, dtype, kind.context)
        self._code, self._kind, self._config = code, kind, base.config
        self._states: list[Any] = []
        self._heads: set[tuple[int, int]] = set()
        self.vocabulary = len(table.weight)
        layers = [*expect(base.layers, torch.nn.ModuleList)][: base.config.num_hidden_layers]

        self._x_and_zeros = self._buffer(size, more_rows=kind.is_padded)
        self.x, self.residual, self._y = self._x_and_zeros[:rows], *map(self._buffer, [size] * 2)
        self.hidden_states = [self._buffer(size) for _ in layers if kind.keeps_hidden_states]
        self._lasting = self._in_use.copy()  # Other buffers last until the next norm.
        # With cold caches, NumPy fills a few indices several times as fast as torch.
        self.indices = np.zeros((5 if code.family.sections else 3, max(rows, kind.batch)), np.int64)
        self.ids, self.lengths = self.indices[0, :rows], self.indices[1, : kind.batch]
        self.positions = self.indices[2:, :rows] if code.family.sections else self.indices[2, :rows]
        self.cu_seqlens: Any = np.arange(kind.batch + 1)
        self._unpadded = np.arange(rows)  # Each token's row of x, or for padding the row of zeros.
        self._rope = self._rope_options(expect(base.rotary_emb, code.rotary))
        if kind.takes_ids:
            self._embedding(table, self.ids, self.residual)

        for index, layer in enumerate(layers):
            self._mixer(index, expect(layer, code.layer))
            if index + 1 < len(layers):
                self._feed_forward(layer)
        if len(self._heads) != 1:
            raise Declined("it has no attention layer, or their KV heads differ")
        self.shapes = Shapes(dtype, self._heads.pop(), self._states)
        self._last_layer, self._last_norm = layers[-1], base.norm

    def _finish(self, head: Module, out: Tensor = None) -> Tensor:
        """Returns the logits, or without a head the last norm's output."""
        self._feed_forward(self._last_layer)
        if head is None and out is not None:
            self.x = out
        self._norm(self._last_norm)
        return self.x if head is None else self._project(self.x, head, out=out)[0]

    def record(self, buffers: Buffers, key_mask: Tensor) -> StepProgram:
        calls: list[Bound] = []
        try:
            for call in self._calls:
                if isinstance(call, Bound):
                    calls.append(call)
                else:
                    index, bind = call
                    calls += bind(*buffers.pairs[index], key_mask)
            return StepProgram(calls, context=self._context)
        except (ValueError, TypeError, UnsupportedError) as cause:
            raise Declined(f"its step cannot be recorded: {cause}") from None

    def update_inv_freq(self) -> None:
        if self.inv_freq is not self._source_inv_freq:
            self.inv_freq.copy_(self._source_inv_freq)

    def _norm_terms(self, norm: Module) -> tuple[Tensor, dict[str, float]]:
        if follows(norm, _dense.CENTRED_NORM):
            options = {"eps": norm.eps, "weight_offset": 1.0}
        else:
            options = {"eps": patched(norm, _dense.NORM).variance_epsilon, "weight_offset": 0.0}
        return self._vector(self._checked(norm.weight)), options

    def _norm(self, norm: Module, first: bool = False) -> None:
        weight, options = self._norm_terms(norm)
        self._in_use = self._lasting.copy()
        if first:
            self._add(rmsnorm, self.residual, weight, **options, out=self.x)
        else:
            self._add(add_rmsnorm, self._y, self.residual, weight, **options, out=self.x)

    def _mixer(self, index: int, layer: Module) -> None:
        self._norm(layer.input_layernorm, first=index == 0)
        if self._kind.keeps_hidden_states:
            every = torch.arange(self.x.shape[1], device="cpu")
            self._gather(self.residual, every, self.hidden_states[index])
        is_gdn = getattr(layer, "block_type", None) == "linear_attention"
        mixer = layer.linear_attn if is_gdn else layer.self_attn
        kinds = getattr(self._config, "layer_types", None)
        if getattr(mixer, "sliding_window", None) or getattr(self._config, "sliding_window", None):
            raise Declined("it has a sliding window")
        if kinds and kinds[index] != ("linear_attention" if is_gdn else "full_attention"):
            raise Declined(f"it has a layer of the type {kinds[index]}")
        if getattr(mixer, "layer_idx", index) != index:
            raise Declined("its layers have been reordered")
        if layer.training and layer.gradient_checkpointing:
            raise Declined("it is in train mode, with gradient checkpointing")
        if is_gdn:
            self._gdn(index, patched(mixer, _gdn.RULE))
        else:
            self._attention(index, expect(mixer, self._code.attention))

    def _feed_forward(self, layer: Module) -> None:
        self._norm(layer.post_attention_layernorm)
        if stock_class(layer.mlp) is self._code.block:
            self._moe(layer.mlp)
        else:
            self._mlp(patched(layer.mlp, _dense.MLP))

    def _rope_options(self, rotary: Module) -> dict[str, Any]:
        if rotary.rope_type not in ("default", "linear", "yarn", "llama3"):
            raise Declined(f"its RoPE is of the type {rotary.rope_type}")
        options = {"attention_factor": rotary.attention_scaling}
        if self._code.family.sections:
            options |= {"sections": _sections(rotary), "interleaved_sections": True}
        self._source_inv_freq = rotary.inv_freq.detach()
        self.inv_freq = self._source_inv_freq.float()  # A copy only if `model.to` has rounded it.
        return options

    def _attention(self, index: int, layer: Module) -> None:
        if obstacle := _attention.program_obstacle(layer):
            raise Declined(obstacle)
        family, size, context = self._code.family, layer.head_dim, self._context
        q, k, v = self._project(self.x, layer.q_proj, layer.k_proj, layer.v_proj)
        k, v = k.unflatten(1, (-1, size)), v.unflatten(1, (-1, size))
        q, *gate = q.unflatten(1, (-1, 1 + family.gated, size)).unbind(2)
        out = self._buffer(*q.shape[1:])
        options = self._rope.copy()
        if family.qk_norm:
            options["q_weight"], terms = self._norm_terms(layer.q_norm)
            options["k_weight"], k_terms = self._norm_terms(layer.k_norm)
            if terms != k_terms:
                raise Declined("its norms of q and k differ in kind")
            options |= terms
        shared = {"cu_seqlens": self.cu_seqlens, "lengths": self.lengths, "context": context}
        positions, inv_freq = self.positions, self.inv_freq
        scores = {"scale": layer.scaling, "causal": bool(self._kind.rows)}

        def bind(keys: Tensor, values: Tensor, key_mask: Tensor) -> list[Bound]:
            cache = {"k_cache": keys, "v_cache": values}
            return [
                qk_rope._bind(
                    q, k, positions, inv_freq, **options, v=v, **cache, out=(q, k), **shared
                ),
                attention._bind(q, keys, values, **scores, key_mask=key_mask, out=out, **shared),
            ]

        self._calls.append((index, bind))
        self._states.append(None)
        self._heads.add((k.shape[1], size))
        if gate:
            self._add(output_gate, out, gate[0], out=out)
        self._project(out.flatten(1), layer.o_proj, out=self._y)

    def _gdn(self, index: int, layer: Module) -> None:
        x = self.x
        if self._kind.is_padded:  # transformers zeroes the padding's input.
            x = self._buffer(x.shape[1])
            self._add(embedding, self._unpadded, Weights(self._x_and_zeros), out=x)
        if hasattr(layer, "in_proj_qkvz"):
            qkv, b = self._project(x, layer.in_proj_qkvz, layer.in_proj_ba)
            z = a = None
        else:
            linears = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
            qkv, z, b, a = self._project(x, *linears)
        out = self._buffer(layer.value_dim)
        # A GGUF file has out_proj's columns in tiled order, so the heads are written that way.
        heads = layer.num_k_heads, layer.num_v_heads // layer.num_k_heads
        tiled = torch.arange(layer.value_dim, device="cpu").view(*heads, -1).transpose(0, 1)
        order = getattr(layer.out_proj.weight, "column_order", None)
        is_tiled = order is not None and order.equal(tiled.flatten())
        target = out.unflatten(1, tiled.shape).transpose(1, 2) if is_tiled else out
        options = _gdn.options_of(layer) | {"cu_seqlens": self.cu_seqlens, "out": target}
        options = {
            name: self._vector(v) if torch.is_tensor(v) else v for name, v in options.items()
        }
        options["context"] = self._context

        def bind(conv_state: Tensor, state: Tensor, key_mask: Tensor) -> list[Bound]:
            return [gdn_layer._bind(qkv, z, b, a, conv_state, state, **options)]

        self._calls.append((index, bind))
        self._states.append(_gdn.state_shapes(layer))
        self._project(out, layer.out_proj, out=self._y, is_reordered=is_tiled)

    def _mlp(self, mlp: Module) -> None:
        order = column_order(patched(mlp.gate_proj, _dense.LINEAR).weight)
        gate, up = self._matrix(mlp.gate_proj, order), self._matrix(mlp.up_proj, order)
        x, inner = self._in_order(self.x, order), self._buffer(gate.shape[0])
        self._add(glu, x, gate, up, activation=_dense.activation_of(mlp), out=inner)
        self._project(inner, mlp.down_proj, out=self._y)

    def _moe(self, block: Module) -> None:
        router, experts = patched(block.gate, _router.RULE), patched(block.experts, _moe.EXPERTS)
        if obstacle := _moe.foreign_function(experts):
            raise Declined(obstacle)
        if obstacle := _moe.fusion_obstacle(experts):
            raise Declined(f"in a {type(experts).__name__}, {obstacle}")
        if (routing := _router.recorded_options(router)) is None:
            raise Declined(f"a {type(router).__name__} cannot be recorded")
        if SPLIT in vars(experts):
            raise Declined("its experts are split")
        for weight in router.weight, experts.gate_up_proj, experts.down_proj:
            self._checked(weight)
        logits = self._buffer(len(router.weight))
        self._add(linear, self.x, handle(router.weight), out=logits)
        ids = self._buffer(router.top_k, dtype=torch.int32)
        weights = self._buffer(router.top_k)
        self._add(moe_route, logits, router.top_k, **routing, out=(ids, weights))
        options = {}
        if follows(block, _moe.BLOCK):
            mlp, gate = patched(block.shared_expert, _dense.MLP), block.shared_expert_gate
            if _dense.activation_of(mlp) != "silu":
                raise Declined("its shared expert's activation is not SiLU")
            self._matrix(gate)
            parts = map(self._matrix, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
            options = {"shared": Experts(*parts), "shared_gate": self._vector(gate.weight)}
        elif hasattr(block, "shared_expert"):
            raise Declined(f"a {type(block).__name__} is not patched")
        self._add(moe, self.x, experts_of(experts), ids, weights, **options, out=self._y)


class Step(Layers):
    """A decode step. The outputs are the last norm's `x`, `out` with the logits or without a head
    x, and `argmax()`."""

    def __init__(self, code: Code, base: Module, head: Module, kind: Kind) -> None:
        super().__init__(code, base, kind, Workspace(kind.batch))
        self._places_weights = kind.context._has_own_nodes
        self.out = self._finish(head)[:, None]
        if head is not None:
            self._choose(self.out[:, 0])

    def record(self, buffers: Buffers, key_mask: Tensor) -> StepProgram:
        program = super().record(buffers, key_mask)
        if self._places_weights:
            self._places_weights = False
            with contextlib.suppress(UnsupportedError):
                program.place_weights()
        return program

    def argmax(self, is_chosen: bool) -> list[int]:
        """Returns torch's argmax of the logits. `sample` has chosen the same unless it has refused
        them, or the largest is one of the denormals, which it takes for 0."""
        tokens: list[int] = self._choices.tolist()
        if is_chosen and all(self._bits[at] & self._exponent for at in enumerate(tokens)):
            return tokens
        return self.out[:, 0].float().argmax(-1).tolist()  # type: ignore[no-any-return]

    def _choose(self, logits: Tensor) -> None:
        choices = np.zeros(len(logits), np.int64)
        self._add(sample, logits, temperature=0, out=choices)
        integers = torch.int32 if logits.itemsize == 4 else torch.int16
        self._choices: Any = choices.data
        self._bits = logits.view(integers).numpy().data
        self._exponent = int(logits.new_full((), math.inf).view(integers))
