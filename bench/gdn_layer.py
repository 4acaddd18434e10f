"""What is measured of tw_gdn_layer and tw_gdn_decode, with heads 16/32 and cold float32 states.
The ceiling of a prefill is tw_gdn_prefill alone, and that of a decode is negating the same states
in place. Both are timed in the same rounds."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import tilewright as tw
from tests import reference

from .harness import COLD_BYTES, OURS, Contender, Result, Settings, race

PEERS = ["transformers"]
DEVICES = ["cpu"]
KEY_HEADS, HEADS, DIM, WIDTH = 16, 32, 128, 4
VALUES, CHANNELS = HEADS * DIM, (2 * KEY_HEADS + HEADS) * DIM
CHECKED_TOKENS = 64
CASES = {  # Sequences, and tokens in each.
    "layer T=4096": (1, 4096),
    "layer decode batch 1": (1, 1),
    "layer decode batch 32": (32, 1),
    "rule decode batch 1": (1, 1),
    "rule decode batch 32": (32, 1),
}

Step = Callable[[Any, Any], Any]  # From conv states and recurrent states to [T, Hv V].


class Workload:
    def __init__(self, sequences: int, length: int) -> None:
        import torch

        def normal(*shape: int) -> Any:
            return torch.randn(shape).bfloat16()

        torch.manual_seed(0)
        self.sequences, self.length = sequences, length
        self.projections = [normal(sequences * length, n) for n in (CHANNELS, VALUES, HEADS, HEADS)]
        self.parameters = {
            "conv_weight": normal(CHANNELS, WIDTH) / 2,
            "a_log": torch.linspace(-7, 0.7, HEADS),
            "dt_bias": normal(HEADS),
            "norm_weight": normal(DIM),
        }
        self.cu_seqlens = torch.arange(sequences + 1) * length
        pools = 2 * COLD_BYTES // (4 * sequences * VALUES * DIM)
        self.first = (
            normal(sequences, CHANNELS, WIDTH),
            normal(sequences, HEADS, DIM, DIM).float() / 8,
        )
        self.pools = itertools.cycle([[x.clone() for x in self.first] for _ in range(pools)])

    def rule_inputs(self) -> list[Any]:
        qkv, _, b, a = self.projections
        heads = qkv.view(len(qkv), -1, DIM).split([KEY_HEADS, KEY_HEADS, HEADS], 1)
        return [*(x.contiguous() for x in heads), -a.abs().float() / 10, b.sigmoid()]

    def expected(self, whole_layer: bool) -> Any:
        """The first tokens of the first sequence."""
        count = min(self.length, CHECKED_TOKENS)
        window, state = (x[0].float().numpy() for x in self.first)
        if not whole_layer:
            q, k, v, g, beta = (x[:count].float().numpy() for x in self.rule_inputs())
            out, _ = reference.gdn_prefill(q, k, v, g, beta, state[None], l2norm=True)
            return out.reshape(count, -1)
        qkv, z, b, a = (x[:count].float().numpy() for x in self.projections)
        parameters = {name: x.float().numpy() for name, x in self.parameters.items()}
        return reference.gdn_layer(qkv, z, b, a, window, state, **parameters)[0]

    def contender(self, name: str, step: Step, expected: Any) -> Contender:
        out = step(*(x.clone() for x in self.first))[: len(expected)].flatten(1)
        error = reference.relative_error(out.float().numpy(), expected)
        return Contender(name, lambda: step(*next(self.pools)), error)


def _transformers(work: Workload) -> Step:
    """Qwen3.5's own forward, with its projections replaced by their results."""
    import torch
    from transformers import DynamicCache, Qwen3_5TextConfig
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    config = Qwen3_5TextConfig(
        hidden_size=1, linear_num_key_heads=KEY_HEADS, linear_num_value_heads=HEADS
    )
    layer, cache = Qwen3_5GatedDeltaNet(config, 0), DynamicCache(config=config)
    for name, result in zip(("qkv", "z", "b", "a"), work.projections, strict=True):
        shaped = result.view(work.sequences, work.length, -1)
        getattr(layer, f"in_proj_{name}").forward = lambda _, shaped=shaped: shaped
    layer.out_proj = torch.nn.Identity()
    layer.conv1d.weight.data = work.parameters["conv_weight"][:, None]
    layer.A_log.data, layer.dt_bias.data = work.parameters["a_log"], work.parameters["dt_bias"]
    layer.norm.weight.data = work.parameters["norm_weight"]
    own, hidden = cache.layers[0], torch.zeros(work.sequences, work.length, 1)
    own.update_conv_state(work.first[0])
    own.update_recurrent_state(work.first[1])

    def step(window: Any, state: Any) -> Any:
        own.conv_states[0], own.recurrent_states[0] = window, state
        with torch.no_grad():
            return layer(hidden, cache).flatten(0, 1)

    return step


def _measure(case: str, work: Workload, context: tw.Context, settings: Settings) -> Result:
    whole_layer, inputs = case.startswith("layer"), work.rule_inputs()
    options: dict[str, Any] = {"cu_seqlens": work.cu_seqlens, "context": context}

    def layer(window: Any, state: Any) -> Any:
        qkv, z, b, a = work.projections
        return tw.gdn_layer(qkv, z, b, a, window, state, **work.parameters, **options)

    def rule(_: Any, state: Any) -> Any:
        op = tw.gdn_decode if work.length == 1 else tw.gdn_prefill
        return op(*inputs, state, l2norm=True, **options)

    expected = work.expected(whole_layer)
    contenders = [work.contender(OURS, layer if whole_layer else rule, expected)]
    if whole_layer and "transformers" in settings.peers:
        stock = _transformers(work)  # Its states are KV: transposed for the check, not when timed.
        checked = work.contender("transformers", lambda w, s: stock(w, s.mT.contiguous()), expected)
        contenders.append(dataclasses.replace(checked, run=lambda: stock(*next(work.pools))))
    floor_step: Step = rule if work.length > 1 else lambda _, state: state.neg_()
    floor = Contender("floor", lambda: floor_step(*next(work.pools)), 0)
    seconds, info = race([*contenders, floor], settings.rounds, bound=0.02), context.info
    errors = {contender.name: contender.error for contender in contenders}
    least = statistics.median(seconds.pop("floor"))
    return Result("gdn_layer", case, info.isa, info.threads, 0, least, seconds, errors)


def results(settings: Settings) -> Iterator[Result]:
    import torch

    for case in filter(settings.wants, CASES):
        work = Workload(*CASES[case])
        for threads, isa in itertools.product(settings.threads, settings.isas):
            torch.set_num_threads(threads)
            yield _measure(case, work, tw.Context(threads=threads, isa=isa), settings)


def figures(settings: Settings) -> Iterator[tuple[str, float]]:
    """There are none without a peer."""
    return iter(())
