"""The Mamba-2 layers of Nemotron-H, Bamba, Granite's hybrids and Mamba-2 itself."""

from typing import Any

from ...conv import causal_conv1d
from ...mamba2 import mamba2_layer, mamba2_prefill
from .._calls import Module, Tensor
from ._recurrent import Mixer, Shapes, Step, rule_of

_CLASSES = "NemotronHMamba2Mixer", "BambaMixer", "GraniteMoeHybridMambaLayer", "Mamba2Mixer"


def _shapes(m: Module) -> Shapes:
    return (m.conv_dim, m.conv_kernel_size), (m.num_heads, m.head_dim, m.ssm_state_size)


def _limits(m: Module) -> dict[str, float]:
    """Leaves out a limit that is None, or that limits nothing, such as float32's largest number."""
    low, high = m.time_step_limit
    limits = {"dt_min": low} if low is not None and low > 0 else {}
    return limits | ({"dt_max": high} if high is not None and high < 1e38 else {})


def _odd_setting(m: Module) -> str | None:
    limits = _limits(m)
    if "dt_max" in limits and (limits["dt_max"] <= 0 or limits["dt_max"] < limits.get("dt_min", 0)):
        return f"its time_step_limit is {tuple(m.time_step_limit)}"
    return None


def _follows(m: Module, own: Any) -> bool:
    """The stock code skips the limits for the tokens that a cache can take back, and only those."""
    return not (_limits(m) and own.record_past and getattr(own, "recurrent_states_to_keep", 0))


def _project(m: Module, x: Tensor, mask: Tensor, own: Any) -> tuple[Tensor, Step]:
    width, group_width = m.num_heads * m.head_dim, m.n_groups * m.ssm_state_size
    z, xbc, dt = m.in_proj(x).flatten(0, 1).split([width, m.conv_dim, m.num_heads], 1)
    scan = {"a_log": m.A_log, "dt_bias": m.dt_bias, "d": m.D}
    if x.shape[1] > 1 or own is None or not own.has_previous_state[0]:
        scan |= _limits(m)  # The stock code skips them in a decode step.

    def step(window: Tensor, state: Tensor, **batch: Any) -> Tensor:
        weights = {"conv_weight": m.conv1d.weight[:, 0], "conv_bias": m.conv1d.bias}
        weights |= {"norm_weight": m.norm.weight, "eps": m.norm.variance_epsilon}
        weights["norm_groups"] = width // getattr(m.norm, "group_size", width)
        return mamba2_layer(xbc, z, dt, window, state, **weights, **scan, **batch)

    def padded_step(window: Tensor, state: Tensor, **batch: Any) -> Tensor:
        """Padding is zeroed again after the convolution, which has a bias."""
        mixed = causal_conv1d(xbc, m.conv1d.weight[:, 0], window, bias=m.conv1d.bias, **batch)
        mixed *= mask.expand(x.shape[:2]).reshape(-1, 1)
        values, *groups = mixed.split([width, group_width, group_width], 1)
        b, c = (each.unflatten(1, (m.n_groups, -1)) for each in groups)
        y = mamba2_prefill(values.unflatten(1, (m.num_heads, -1)), dt, b, c, state, **scan, **batch)
        return type(m.norm).forward(m.norm, y.flatten(1), z).to(y.dtype)

    return xbc, step if mask is None else padded_step


_MIXER = Mixer(
    {"norm": "RMSNormGated"},
    _shapes,
    _project,
    transposed=False,
    cpu_only=True,
    odd_setting=_odd_setting,
    follows=_follows,
)
RULE = rule_of(dict.fromkeys(_CLASSES, _MIXER))
