"""Binds the ops of a model's decode step, for one batch size.

    residual = embedding(ids)
    for each layer:
        x = add_rmsnorm(y, residual);  y = attention or GDN of x
        x = add_rmsnorm(y, residual);  y = MLP or MoE of x
    x = add_rmsnorm(y, residual);  logits = linear(x);  choices = sample(logits)

All layers share the activations' buffers. The calls that touch a cache are bound for each cache,
and the others only once. Whatever the ops cannot do raises `Declined`."""

import contextlib
import itertools
import math
from collections.abc import Callable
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
    multi_linear,
    output_gate,
    qk_rope,
    rmsnorm,
    sample,
)
from .._calls import DTYPES, Declined, Module, Tensor
from .._layers import _attention, _dense, _gdn, _moe
from .._layers._split import SPLIT, experts_of
from .._layers._swap import Rule, stock_class
from .._packed import Packed, column_order, handle, same_order
from ._cache import Buffers, Shapes
from ._families import Code

# Binds the calls of one layer, given its pair of tensors in the cache and the key mask.
_CacheCalls = Callable[[Tensor, Tensor, Tensor], list[Bound]]


@dataclass(frozen=True)
class Kind:
    """What distinguishes one model's steps from each other."""

    batch: int
    takes_ids: bool  # Otherwise it starts from embeddings.
    keeps_hidden_states: bool
    context: Context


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


def _expect(module: Module, kind: type) -> Module:
    if stock_class(module) is not kind:
        raise Declined(f"it has a {type(module).__name__} in place of a {kind.__name__}")
    return module


def _follows(module: Module, rule: Rule) -> bool:
    return vars(type(module)).get("_rule") is rule


def _patched(module: Module, rule: Rule) -> Module:
    if not _follows(module, rule):
        raise Declined(f"a {type(module).__name__} is not patched")
    if obstacle := rule.obstacle(module):
        raise Declined(f"in a {type(module).__name__}, {obstacle}")
    return module


def _sections(rotary: Module) -> tuple[int, int, int]:
    """Returns how many frequencies each position gets. transformers lets the sections overrun."""
    count = len(rotary.inv_freq)
    height, width = (len(range(count)[i : 3 * rotary.mrope_section[i] : 3]) for i in (1, 2))
    return count - height - width, height, width


class Step:
    """The inputs are `ids` or `residual`, `positions`, `lengths` and `inv_freq`. The outputs are
    the last norm's `x`, `out` with the logits or without a head x, `argmax()`, and each layer's
    input in `hidden_states` if those are kept. `indices` is the ids, lengths and positions."""

    def __init__(self, code: Code, base: Module, head: Module, kind: Kind) -> None:
        self._code, self._kind, self._config = code, kind, base.config
        self._calls: list[Bound | tuple[int, _CacheCalls]] = []
        self._buffers: dict[tuple[Any, ...], Tensor] = {}
        self._places_weights = kind.context._has_own_nodes
        self._states: list[Any] = []
        self._heads: set[tuple[int, int]] = set()

        table = _expect(base.embed_tokens, torch.nn.Embedding)
        self._dtype, size = table.weight.dtype, table.weight.shape[1]
        if self._dtype not in DTYPES:
            raise Declined(f"its weights are {self._dtype}")
        self.vocabulary = len(table.weight)
        self.residual, self.x, self._y = (self._buffer(n, size) for n in ("residual", "x", "y"))
        # With cold caches, NumPy fills a few indices several times as fast as torch.
        self.indices = np.zeros((5 if code.family.sections else 3, kind.batch), np.int64)
        self.ids, self.lengths = self.indices[:2]
        self.positions = self.indices[2:] if code.family.sections else self.indices[2]
        self._cu_seqlens = torch.arange(kind.batch + 1, device="cpu")
        self._rope = self._rope_options(_expect(base.rotary_emb, code.rotary))
        if kind.takes_ids:
            self._embedding(table)

        layers = [*_expect(base.layers, torch.nn.ModuleList)][: base.config.num_hidden_layers]
        kept = len(layers) * kind.keeps_hidden_states
        self.hidden_states = self.x.new_zeros(kept, kind.batch, size)
        for index, layer in enumerate(layers):
            self._layer(index, _expect(layer, code.layer))
        self._norm(base.norm)
        self.out = (self.x if head is None else self._project("logits", self.x, head)[0])[:, None]
        if head is not None:
            self._choose(self.out[:, 0])
        if len(self._heads) != 1:
            raise Declined("it has no attention layer, or their KV heads differ")
        self.shapes = Shapes(self._dtype, self._heads.pop(), self._states)

    def record(self, buffers: Buffers, key_mask: Tensor) -> StepProgram:
        calls: list[Bound] = []
        for call in self._calls:
            if isinstance(call, Bound):
                calls.append(call)
            else:
                index, bind = call
                calls += bind(*buffers.pairs[index], key_mask)
        program = StepProgram(calls, context=self._kind.context)
        if self._places_weights:
            self._places_weights = False
            with contextlib.suppress(UnsupportedError):
                program.place_weights()
        return program

    def update_inv_freq(self) -> None:
        if self.inv_freq is not self._source_inv_freq:
            self.inv_freq.copy_(self._source_inv_freq)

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

    def _add(self, op: Any, *arguments: Any, **options: Any) -> Any:
        self._calls.append(call := op._bind(*arguments, **options, context=self._kind.context))
        return call.out

    def _buffer(self, name: str, *shape: int, dtype: Any = None) -> Tensor:
        if (key := (name, shape)) not in self._buffers:
            self._buffers[key] = torch.zeros(
                self._kind.batch, *shape, dtype=dtype or self._dtype, device="cpu"
            )
        return self._buffers[key]

    def _checked(self, weight: Tensor) -> Tensor:
        if weight.dtype != self._dtype:
            raise Declined("its weights differ in dtype")
        return weight

    def _vector(self, weight: Tensor) -> Tensor:
        if type(weight) is Packed:
            raise Declined("a norm, a bias or a gate is quantised")
        return None if weight is None else weight.detach()

    def _matrix(self, module: Module, order: Tensor = None) -> Weights:
        """Returns the weights of a linear that is fused into another op, whose input has its
        columns in `order`."""
        weight = self._checked(_patched(module, _dense.LINEAR).weight)
        is_whole = type(weight) is not Packed or weight.tail is None
        if module.bias is not None or not (is_whole and same_order(column_order(weight), order)):
            raise Declined("an MLP has biases or permuted weights")
        return handle(weight)

    def _embedding(self, table: Module) -> None:
        if table.max_norm is not None or _is_permuted(table.weight):
            raise Declined("its embedding is renormalised or permuted")
        self._add(embedding, self.ids, handle(table.weight), out=self.residual)

    def _gather(self, x: Tensor, order: Tensor, out: Tensor) -> Tensor:
        """out = x[:, order], as a lookup of the longest runs of columns that stay together."""
        starts = torch.nonzero(order.diff() != 1).flatten() + 1
        run = math.gcd(len(order), *starts.tolist())
        rows = torch.arange(len(x), device="cpu")[:, None] * (len(order) // run)
        ids = (rows + order[::run] // run).flatten()
        self._add(embedding, ids, Weights(x.view(-1, run)), out=out.view(-1, run))
        return out

    def _in_order(self, x: Tensor, order: Tensor) -> Tensor:
        return x if order is None else self._gather(x, order, self._buffer("gathered", len(order)))

    def _project(
        self, name: str, x: Tensor, *linears: Module, is_reordered: bool = False
    ) -> list[Tensor]:
        """Returns each linear's output, from one op. A GGUF file may hold a matrix in two parts, or
        with its rows or columns in another order. With `is_reordered`, x already has that one.
        Linears whose columns are in different orders take an op each."""
        orders = [column_order(_patched(module, _dense.LINEAR).weight) for module in linears]
        if not all(same_order(order, orders[0]) for order in orders):
            return [self._project(f"{name} {n}", x, one)[0] for n, one in enumerate(linears)]
        x = x if is_reordered else self._in_order(x, orders[0])
        outs, parts, biases, targets, reordered = [], [], [], [], []
        for number, module in enumerate(linears):
            weight = self._checked(module.weight)
            outs.append(
                out := self._y if name == "y" else self._buffer(f"{name} {number}", len(weight))
            )
            if type(weight) is Packed and weight.tail is not None:
                if module.bias is not None:
                    raise Declined("a projection in two parts has a bias")
                stored = self._buffer(f"rows {number}", len(weight))
                parts += [handle(weight), handle(weight.tail)]
                biases += [None, None]
                targets += stored.tensor_split([len(weight.codes)], 1)
                reordered.append((stored, weight.row_order, out))
            else:
                parts.append(handle(weight))
                biases.append(self._vector(module.bias))
                targets.append(out)
        if parts[1:]:
            self._add(multi_linear, x, parts, biases=biases, out=targets)
        else:
            self._add(linear, x, parts[0], bias=biases[0], out=targets[0])
        for arguments in reordered:
            self._gather(*arguments)
        return outs

    def _norm_terms(self, norm: Module) -> tuple[Tensor, dict[str, float]]:
        if _follows(norm, _dense.CENTRED_NORM):
            options = {"eps": norm.eps, "weight_offset": 1.0}
        else:
            options = {"eps": _patched(norm, _dense.NORM).variance_epsilon, "weight_offset": 0.0}
        return self._vector(self._checked(norm.weight)), options

    def _norm(self, norm: Module, first: bool = False) -> None:
        weight, options = self._norm_terms(norm)
        if first:
            self._add(rmsnorm, self.residual, weight, **options, out=self.x)
        else:
            self._add(add_rmsnorm, self._y, self.residual, weight, **options, out=self.x)

    def _layer(self, index: int, layer: Module) -> None:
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
            self._gdn(index, _patched(mixer, _gdn.RULE))
        else:
            self._attention(index, _expect(mixer, self._code.attention))
        self._norm(layer.post_attention_layernorm)
        if stock_class(layer.mlp) is self._code.block:
            self._moe(layer.mlp)
        else:
            self._mlp(_patched(layer.mlp, _dense.MLP))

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
        family, size, context = self._code.family, layer.head_dim, self._kind.context
        q, k, v = self._project("qkv", self.x, layer.q_proj, layer.k_proj, layer.v_proj)
        k, v = k.unflatten(1, (-1, size)), v.unflatten(1, (-1, size))
        q, *gate = q.unflatten(1, (-1, 1 + family.gated, size)).unbind(2)
        out = self._buffer("heads", *q.shape[1:])
        options = self._rope.copy()
        if family.qk_norm:
            options["q_weight"], terms = self._norm_terms(layer.q_norm)
            options["k_weight"], k_terms = self._norm_terms(layer.k_norm)
            if terms != k_terms:
                raise Declined("its norms of q and k differ in kind")
            options |= terms
        shared = {"cu_seqlens": self._cu_seqlens, "lengths": self.lengths, "context": context}
        positions, inv_freq, scale = self.positions, self.inv_freq, layer.scaling

        def bind(keys: Tensor, values: Tensor, key_mask: Tensor) -> list[Bound]:
            cache = {"k_cache": keys, "v_cache": values}
            return [
                qk_rope._bind(
                    q, k, positions, inv_freq, **options, v=v, **cache, out=(q, k), **shared
                ),
                attention._bind(q, keys, values, scale=scale, key_mask=key_mask, out=out, **shared),
            ]

        self._calls.append((index, bind))
        self._states.append(None)
        self._heads.add((k.shape[1], size))
        if gate:
            self._add(output_gate, out, gate[0], out=out)
        self._project("y", out.flatten(1), layer.o_proj)

    def _gdn(self, index: int, layer: Module) -> None:
        if hasattr(layer, "in_proj_qkvz"):
            qkv, b = self._project("qkvz", self.x, layer.in_proj_qkvz, layer.in_proj_ba)
            z = a = None
        else:
            linears = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
            qkv, z, b, a = self._project("qkvz", self.x, *linears)
        out = self._buffer("values", layer.value_dim)
        # A GGUF file has out_proj's columns in tiled order, so the heads are written that way.
        heads = layer.num_k_heads, layer.num_v_heads // layer.num_k_heads
        tiled = torch.arange(layer.value_dim, device="cpu").view(*heads, -1).transpose(0, 1)
        order = getattr(layer.out_proj.weight, "column_order", None)
        is_tiled = order is not None and order.equal(tiled.flatten())
        target = out.unflatten(1, tiled.shape).transpose(1, 2) if is_tiled else out
        options = _gdn.options_of(layer) | {"cu_seqlens": self._cu_seqlens, "out": target}
        options = {
            name: self._vector(x) if torch.is_tensor(x) else x for name, x in options.items()
        }
        options["context"] = self._kind.context

        def bind(conv_state: Tensor, state: Tensor, key_mask: Tensor) -> list[Bound]:
            return [gdn_layer._bind(qkv, z, b, a, conv_state, state, **options)]

        self._calls.append((index, bind))
        state = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
        self._states.append(((layer.conv_dim, layer.conv_kernel_size), state))
        self._project("y", out, layer.out_proj, is_reordered=is_tiled)

    def _mlp(self, mlp: Module) -> None:
        order = column_order(_patched(mlp.gate_proj, _dense.LINEAR).weight)
        gate, up = self._matrix(mlp.gate_proj, order), self._matrix(mlp.up_proj, order)
        x, inner = self._in_order(self.x, order), self._buffer("inner", gate.shape[0])
        self._add(glu, x, gate, up, activation=_dense.activation_of(mlp), out=inner)
        self._project("y", inner, mlp.down_proj)

    def _moe(self, block: Module) -> None:
        router, experts = _patched(block.gate, _moe.ROUTER), _patched(block.experts, _moe.EXPERTS)
        if obstacle := _moe.foreign_function(experts):
            raise Declined(obstacle)
        if obstacle := _moe.fusion_obstacle(experts):
            raise Declined(f"in a {type(experts).__name__}, {obstacle}")
        if SPLIT in vars(experts):
            raise Declined("its experts are split")
        for weight in router.weight, experts.gate_up_proj, experts.down_proj:
            self._checked(weight)
        logits = self._buffer("router", len(router.weight))
        self._add(linear, self.x, handle(router.weight), out=logits)
        ids = self._buffer("expert ids", router.top_k, dtype=torch.int32)
        weights = self._buffer("expert weights", router.top_k)
        renormalize = _moe.renormalizes(router)
        self._add(moe_route, logits, router.top_k, renormalize=renormalize, out=(ids, weights))
        options = {}
        if _follows(block, _moe.BLOCK):
            mlp, gate = _patched(block.shared_expert, _dense.MLP), block.shared_expert_gate
            if _dense.activation_of(mlp) != "silu":
                raise Declined("its shared expert's activation is not SiLU")
            self._matrix(gate)
            parts = map(self._matrix, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
            options = {"shared": Experts(*parts), "shared_gate": self._vector(gate.weight)}
        elif hasattr(block, "shared_expert"):
            raise Declined(f"a {type(block).__name__} is not patched")
        self._add(moe, self.x, experts_of(experts), ids, weights, **options, out=self._y)


def _is_permuted(weight: Tensor) -> bool:
    return type(weight) is Packed and (weight.tail is not None or weight.column_order is not None)
