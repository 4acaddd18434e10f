"""A GDN layer and an MoE layer, with heads and experts shared out among torch.distributed's ranks.

torchrun --standalone --nproc-per-node 2 examples/sharded.py
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import tilewright as tw

HIDDEN, KEY_HEADS, VALUE_HEADS, DIM, WIDTH = 128, 4, 8, 32, 4
EXPERTS, TOP_K, INTERMEDIATE = 8, 2, 64
PROMPT, STEPS = 100, 4
KEYS, VALUES = KEY_HEADS * DIM, VALUE_HEADS * DIM


def load_checkpoint() -> dict[str, Tensor]:
    """Made-up weights and a prompt, the same on every rank."""
    shapes = {
        "prompt": (PROMPT, HIDDEN),
        "in": (2 * KEYS + 2 * VALUES + 2 * VALUE_HEADS, HIDDEN),  # q, k, v, z, b and a
        "conv": (2 * KEYS + VALUES, WIDTH),  # q, k and v
        "a_log": (VALUE_HEADS,),
        "dt_bias": (VALUE_HEADS,),
        "norm": (DIM,),
        "out": (HIDDEN, VALUES),
        "router": (EXPERTS, HIDDEN),
        "gate_up": (EXPERTS, 2 * INTERMEDIATE, HIDDEN),
        "down": (EXPERTS, HIDDEN, INTERMEDIATE),
    }
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) / (shape[-1] ** 0.5 if shape[1:] else 1)
        for name, shape in shapes.items()
    }


class Shard:
    """One rank's weights and states. Each layer returns this rank's term of a sum over ranks."""

    def __init__(self, checkpoint: dict[str, Tensor], rank: int, ranks: int) -> None:
        if KEY_HEADS % ranks or EXPERTS % ranks:
            raise ValueError(f"{ranks} ranks cannot share {KEY_HEADS} heads and {EXPERTS} experts")

        def own(whole: Tensor, axis: int = 0) -> Tensor:
            return whole.chunk(ranks, axis)[rank].clone()

        # A key head's value heads are adjacent, so equal runs of each part keep them together.
        sizes = [KEYS, KEYS, VALUES, VALUES, VALUE_HEADS, VALUE_HEADS]
        q, k, v, z, b, a = map(own, checkpoint["in"].split(sizes))
        self.in_projection = tw.Weights(torch.cat([q, k, v, z, b, a]))
        self.columns = [len(q) + len(k) + len(v), len(z), len(b), len(a)]
        self.conv_weight = torch.cat([own(part) for part in checkpoint["conv"].split(sizes[:3])])
        self.a_log, self.dt_bias = own(checkpoint["a_log"]), own(checkpoint["dt_bias"])
        self.norm_weight = checkpoint["norm"]
        self.out_projection = tw.Weights(own(checkpoint["out"], axis=1))
        self.conv_state = torch.zeros(1, len(self.conv_weight), WIDTH - 1)
        self.state = torch.zeros(1, VALUE_HEADS // ranks, DIM, DIM)

        self.router = tw.Weights(checkpoint["router"])
        gate_up, down = (tw.Weights(own(checkpoint[name])) for name in ("gate_up", "down"))
        self.experts = tw.Experts(gate_up, None, down)
        self.first_expert = rank * EXPERTS // ranks

    def gdn(self, x: Tensor) -> Tensor:
        qkv, z, b, a = tw.linear(x, self.in_projection).split(self.columns, dim=1)
        heads = tw.gdn_layer(
            *(qkv, z, b, a, self.conv_state, self.state),
            conv_weight=self.conv_weight,
            a_log=self.a_log,
            dt_bias=self.dt_bias,
            norm_weight=self.norm_weight,
        )
        return tw.linear(heads, self.out_projection)

    def moe(self, x: Tensor) -> Tensor:
        ids, weights = tw.moe_route(tw.linear(x, self.router), TOP_K)
        # The ids of other ranks' experts fall outside this rank's range, and so add nothing.
        return tw.moe(x, self.experts, ids - self.first_expert, weights)


def generate(rank: int, ranks: int, all_reduce: Callable[[Tensor], object]) -> Tensor:
    """The outputs of a prefill and of decode steps, each of which takes the output before it."""
    checkpoint = load_checkpoint()
    shard, x, outputs = Shard(checkpoint, rank, ranks), checkpoint["prompt"], []
    for _ in range(1 + STEPS):
        for layer in (shard.gdn, shard.moe):
            term = layer(torch.nn.functional.rms_norm(x, [HIDDEN]))
            all_reduce(term)
            x = x + term
        outputs.append(x)
        x = x[-1:]
    return torch.cat(outputs)


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sharded = generate(rank, ranks, dist.all_reduce)
    dist.destroy_process_group()
    alone = generate(0, 1, lambda term: None)
    error = float((sharded - alone).abs().max() / alone.abs().max())
    report = f"rank {rank} of {ranks}: {len(sharded)} tokens, within {error:.1e} of one process\n"
    print(report, end="")  # In one write, so that the ranks' lines do not mix.


if __name__ == "__main__":
    main()
