"""Makes a model's config from a GGUF file, and refuses a file that a config contradicts. Shapes
alone do not show the number of heads, the norms' epsilon, RoPE or the routing."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..._library import UnsupportedError
from ._families import FAMILIES, KIMI, NEMOTRON, NEMOTRON_MOE
from ._file import File
from ._layout import HYBRIDS, OSS, plain

_ARCHITECTURES = {
    "llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": OSS, "nemotron_h": NEMOTRON, "kimi_linear": KIMI,
}  # fmt: skip
_WITH_EXPERTS = ("qwen3moe", "qwen3next", "qwen35moe", OSS)
ROPE_FACTORS = "rope_freqs.weight"
_LARGEST_SIZE = 1 << 18

# The config's attribute for each key.
_SIZES = {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
_EPSILON = "attention.layer_norm_rms_epsilon"
_GDN_SIZES = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_EXPERT_SIZES = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}

# Keys for features that none of these models has, with the values that turn them off.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,), "attention.clamp_kqv": (0,), "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,), "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,), "final_logit_softcapping": (0,),
    "embedding_scale": (1, 0), "residual_scale": (1, 0), "logit_scale": (1, 0),
    "expert_count": (0,), "expert_used_count": (0,), "expert_group_count": (1, 0),
    "expert_gating_func": (1, 0), "expert_weights_scale": (1, 0),
    "rope.scaling.alpha": (0,), "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1), "rope.scaling.yarn_log_multiplier": (0,),
    "rope.mrope_interleaved": (True,), "ssm.dt_b_c_rms": (False,), "ssm.v_head_reordered": (False,),
}  # fmt: skip
# YaRN's parameters, with their names in a config and their defaults.
_YARN = {
    "rope.scaling.original_context_length": ("original_max_position_embeddings", None),
    "rope.scaling.yarn_beta_fast": ("beta_fast", 32.0),
    "rope.scaling.yarn_beta_slow": ("beta_slow", 1.0),
    "rope.scaling.yarn_truncate": ("truncate", True),
}
_SCALING = ("rope.scaling.type", "rope.scaling.factor", "rope.scale_linear")
_KNOWN = {*_NEUTRAL, *_YARN, *_SCALING, "rope.scaling.finetuned", "rope.scaling.yarn_attn_factor"}


def _sizes(architecture: str) -> dict[str, str]:
    gdn = _GDN_SIZES if architecture in HYBRIDS else {}
    window = {"attention.sliding_window": "sliding_window"} if architecture == OSS else {}
    return _SIZES | gdn | window | (_EXPERT_SIZES if architecture in _WITH_EXPERTS else {})


def _keys(file: File) -> dict[str, Any]:
    """The keys in the architecture's section. A key may list a value for each layer, with 0 for the
    layers that have no such part. Such a list is reduced to its one value."""
    keys = file.section(file.architecture)
    if "norm_top_k_prob" in keys:  # As Ollama names it.
        keys.setdefault("expert_weights_norm", keys["norm_top_k_prob"])
    for key, value in keys.items():
        if isinstance(value, list) and key != "rope.dimension_sections":
            values = [part for part in value if part or part is False]
            keys[key] = values[0] if values and values.count(values[0]) == len(values) else value
    return keys


def _scaling(keys: dict[str, Any]) -> tuple[str, Any]:
    """RoPE's kind of scaling and its factor. A factor with no type is linear scaling."""
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1
    return (
        ("none", 1)
        if kind == "none" or (kind in ("linear", "yarn") and factor == 1)
        else (kind, factor)
    )


def _rope_factors(file: File) -> Any:
    """What each of RoPE's frequencies is divided by, as in Llama 3.1, or None."""
    stored = file.tensors.get(ROPE_FACTORS)
    if stored and stored.type.name != "F32":
        raise ValueError(f"gguf: expected F32 as {ROPE_FACTORS}, got {stored.type.name}")
    return stored and stored.data.view(np.float32).ravel()


def _number(file: File, keys: dict[str, Any], key: str, default: Any = None) -> Any:
    value = keys.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(
            f"gguf: expected a positive number as {file.architecture}.{key}, "
            f"got {'no such key' if value is None else value}"
        )
    return value


def _size(file: File, keys: dict[str, Any], key: str, default: Any = None) -> int:
    most = 1 << 31 if key == "context_length" else _LARGEST_SIZE
    if type(value := _number(file, keys, key, default)) is not int or value > most:
        raise ValueError(
            f"gguf: expected a whole number up to {most} as {file.architecture}.{key}, got {value}"
        )
    return value


def _scaling_by_frequency(factors: Any, base: float) -> dict[str, Any]:
    """Llama 3.1 and its successors keep the frequencies that turn over 4 times in 8192 tokens,
    divide those that turn under once, and blend the others. For other factors there is LongRoPE,
    which takes a divisor for each frequency but has no decode program."""
    most, length = float(factors.max()), 8192
    turns = length / (2 * math.pi) * base ** (-np.arange(len(factors)) / len(factors))
    kept = np.clip((turns - 1) / 3, 0, 1)
    if 1 < most < math.inf and np.allclose(factors * (kept + (1 - kept) / most), 1, rtol=1e-4):
        limits = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        limits["original_max_position_embeddings"] = length
        return {"rope_type": "llama3", "factor": most, **limits}
    divisors = dict.fromkeys(["short_factor", "long_factor"], factors.tolist())
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0, **divisors}


def _rope_parameters(file: File, keys: dict[str, Any], head_dim: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": _number(file, keys, "rope.freq_base", 1e4)}
    if file.architecture in HYBRIDS:
        rotated = _size(file, keys, "rope.dimension_count", head_dim)
        rope["partial_rotary_factor"] = rotated / head_dim
    if file.architecture.startswith("qwen35") and "rope.dimension_sections" in keys:
        if len(sections := keys["rope.dimension_sections"]) < 3 or min(sections) < 0:
            raise ValueError(f"gguf: expected 3 sizes as rope.dimension_sections, got {sections}")
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    kind, factor = _scaling(keys)
    if kind in ("linear", "yarn"):
        key = "rope.scaling.factor"
        rope |= {"rope_type": kind, "factor": float(_number(file, keys, key, factor))}
    elif (factors := _rope_factors(file)) is not None:
        rope |= _scaling_by_frequency(factors, rope["rope_theta"])
    if rope["rope_type"] in ("yarn", "longrope"):
        key = "rope.scaling.original_context_length"
        length = _number(file, keys, key if keys.get(key) else "context_length")
        rope["original_max_position_embeddings"] = length
    if kind == "yarn":
        if file.architecture == OSS:  # It was trained so, but older files have no key for that.
            keys = {"rope.scaling.yarn_truncate": False} | keys
        rope = {name: keys[key] for key, (name, _) in _YARN.items() if key in keys} | rope
        for key in "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow":
            _number(file, keys, key, 1)
    return rope


def _from_tensors(file: File, layers: int) -> dict[str, Any]:
    """The settings that follow from the tensors' names and shapes, which the keys may omit."""

    def having(name: str) -> list[int]:
        return [layer for layer in range(layers) if f"blk.{layer}.{name}" in file.tensors]

    found: dict[str, Any] = {
        "attention_bias": bool(having("attn_q.bias")),
        "mlp_bias": bool(having("ffn_up.bias")),
    }
    sizes = {
        "intermediate_size": "ffn_down.weight",
        "moe_intermediate_size": "ffn_down_exps.weight",
        "shared_expert_intermediate_size": "ffn_down_shexp.weight",
    }
    if file.architecture == OSS:
        sizes = {"intermediate_size": "ffn_down_exps.weight"}
    elif file.architecture in _WITH_EXPERTS:
        found["mlp_only_layers"] = having("ffn_down.weight")
    for size, name in sizes.items():
        for layer in having(name)[:1]:
            found[size] = file.tensors[f"blk.{layer}.{name}"].shape[-1]
    if file.architecture in HYBRIDS:
        gdn = {*having("ssm_conv1d.weight"), *having("ssm_out.weight")}
        kinds = ["linear" if layer in gdn else "full" for layer in range(layers)]
        found["layer_types"] = [f"{kind}_attention" for kind in kinds]
    return found


def _layers(file: File, keys: dict[str, Any]) -> int:
    layers: int = _size(file, keys, "block_count") - keys.get("nextn_predict_layers", 0)
    if not 0 < layers <= len(file.tensors):
        raise ValueError(f"gguf: {file.path} has {len(file.tensors)} tensors for {layers} layers")
    return layers


def _settings(file: File, keys: dict[str, Any]) -> dict[str, Any]:
    keys.setdefault("attention.head_count_kv", keys.get("attention.head_count"))
    sizes: dict[str, Any] = {
        name: _size(file, keys, key) for key, name in _sizes(file.architecture).items()
    }
    sizes["rms_norm_eps"] = float(_number(file, keys, _EPSILON))
    layers, head_dim = _layers(file, keys), sizes["hidden_size"] // sizes["num_attention_heads"]
    head_dim = _size(file, keys, "attention.key_length", head_dim)
    sizes |= _from_tensors(file, layers) | {"num_hidden_layers": layers, "head_dim": head_dim}
    if file.architecture in HYBRIDS:
        inner = _size(file, keys, "ssm.inner_size")
        sizes["linear_value_head_dim"] = inner // sizes["linear_num_value_heads"]
    if file.architecture in ("qwen3moe", "qwen3next"):
        sizes["norm_topk_prob"] = bool(keys.get("expert_weights_norm", True))
    return sizes | {"rope_parameters": _rope_parameters(file, keys, head_dim)}


def _table_settings(file: File, keys: dict[str, Any]) -> dict[str, Any]:
    epsilon = _number(file, keys, _EPSILON, keys.get("attention.layer_norm_epsilon"))
    family = FAMILIES[file.architecture]
    own = family.settings(file, keys, _layers(file, keys), functools.partial(_size, file, keys))
    return own | {family.epsilon: float(epsilon)}


def config_of(file: File) -> Any:
    """A key that is absent has llama.cpp's default, which is often not that of transformers."""
    file = plain(file)
    families = {architecture: family for family, architecture in _ARCHITECTURES.items()}
    families[NEMOTRON_MOE] = "nemotron_h"
    if file.architecture not in families:
        raise UnsupportedError(
            f"gguf: expected one of the architectures {', '.join(families)}, "
            f"got {file.architecture} in {file.path}"
        )
    keys = _keys(file)
    sizes = (_table_settings if file.architecture in FAMILIES else _settings)(file, keys)
    if "token_embd.weight" not in file.tensors:
        raise ValueError(f"gguf: {file.path} has no tensor token_embd.weight")
    sizes["pad_token_id"] = None
    sizes["vocab_size"] = file.tensors["token_embd.weight"].shape[0]
    sizes["tie_word_embeddings"] = "output.weight" not in file.tensors
    if "context_length" in keys:
        sizes["max_position_embeddings"] = _size(file, keys, "context_length")
    try:
        config = AutoConfig.for_model(
            families[file.architecture], bos_token_id=None, eos_token_id=None, **sizes
        )
    except StrictDataclassError as cause:
        raise ValueError(f"gguf: transformers refuses the sizes in {file.path}: {cause}") from None
    if conflict := next(_conflicts(file, config), None):
        raise UnsupportedError("gguf: {} is {}, and only {} is supported".format(*conflict))
    return config


def _allowed(keys: dict[str, Any], config: Any, head_dim: int) -> dict[str, tuple[Any, ...]]:
    """The values that each key may have. The first is the model's own."""
    architecture, rope = architecture_of(config), config.rope_parameters
    own = {key: getattr(config, name) for key, name in _sizes(architecture).items()}
    own[_EPSILON] = config.rms_norm_eps
    own["block_count"] = config.num_hidden_layers + keys.get("nextn_predict_layers", 0)
    own["attention.key_length"] = own["attention.value_length"] = head_dim
    own["rope.freq_base"] = rope["rope_theta"]
    own["rope.dimension_count"] = _rotated(config, head_dim)
    own["hidden_activation"] = config.hidden_act
    if architecture in HYBRIDS:
        own["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        own["ssm.norm_epsilon"] = config.rms_norm_eps
    if architecture in _WITH_EXPERTS:
        own["expert_weights_norm"] = getattr(config, "norm_topk_prob", True)
    if rope["rope_type"] == "yarn":
        own |= {key: rope.get(name, default) for key, (name, default) in _YARN.items()}
    allowed = _NEUTRAL | {key: (value,) for key, value in own.items()}
    if rope["rope_type"] == "yarn":
        # The converter copies `attention_factor`, which is the scale, or `attn_factor`, which
        # llama.cpp and transformers ignore. In DeepSeek-R1-0528-Qwen3-8B that is 1 / scale.
        scale = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")[1]
        allowed["rope.scaling.yarn_attn_factor"] = rope.get("attn_factor", scale), 1 / scale
    if architecture == OSS:
        allowed["rope.freq_base_swa"] = (rope["rope_theta"],)
        allowed["attention.sliding_window_pattern"] = 2, _alternating(config)
    allowed["attention.scale"] = head_dim**-0.5, 0
    if architecture.startswith("qwen35"):
        sections = list(rope.get("mrope_section", [11, 11, 10]))
        allowed["rope.dimension_sections"] = sections, [*sections, 0]
        allowed["ssm.v_head_reordered"] = True, False
    window, stated = getattr(config, "sliding_window", None), keys.get("attention.sliding_window")
    if window or not isinstance(stated, int) or stated < config.max_position_embeddings:
        allowed["attention.sliding_window"] = (window or 0,)
    return allowed


def _alternating(config: Any) -> list[bool]:
    """Which of gpt-oss's layers have a window."""
    return [layer % 2 == 0 for layer in range(config.num_hidden_layers)]


def _oss_conflicts(config: Any) -> Iterator[tuple[str, str, str]]:
    """The architecture fixes these, so files have no keys for them."""
    windows = [kind == "sliding_attention" for kind in config.layer_types]
    if windows != _alternating(config):
        yield "the pattern of windows", str(_alternating(config)), str(windows)
    for name, fixed in ("swiglu_alpha", 1.702), ("swiglu_limit", 7):
        if (own := getattr(config, name, fixed)) != fixed:
            yield name, _shown(fixed), _shown(own)


def _rotated(config: Any, head_dim: int) -> int:
    """How many of a head's elements RoPE turns."""
    if architecture_of(config) not in HYBRIDS:
        return head_dim
    return int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))


def _shown(value: Any) -> str:
    """A file holds float32, so numbers are compared as that prints them."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return str(int(single) if float(single).is_integer() else single)


def _rope_conflicts(file: File, config: Any, head_dim: int) -> Iterator[tuple[str, str, str]]:
    """A config may turn on YaRN, linear or dynamic scaling where the file has no key for it, which
    is how users lengthen a context. Scaling by frequency is trained, so a file with RoPE's base
    must have those factors too."""
    keys, rope = _keys(file), config.rope_parameters
    kind, factor = _scaling(keys)
    own_kind = rope["rope_type"]
    has_scaling = any(key in keys for key in _SCALING)
    by_frequency = own_kind not in ("default", "dynamic", "linear", "yarn")
    own = ("none", 1)
    if own_kind in ("linear", "yarn"):
        own = _scaling({"rope.scaling.type": own_kind, "rope.scaling.factor": rope["factor"]})
    stated, expected = (
        name if size == 1 else f"{name} by {_shown(size)}" for name, size in ((kind, factor), own)
    )
    factors = _rope_factors(file)
    if by_frequency and kind == own_kind and factors is None:
        return  # The file names the kind, and has no place for its parameters.
    if has_scaling and stated != expected:
        yield f"{file.architecture}.rope.scaling", stated, expected
    if factors is None and not has_scaling and "rope.freq_base" not in keys:
        return
    pairs = _rotated(config, head_dim) // 2
    own_factors = np.ones(pairs)
    if by_frequency:
        frequencies = ROPE_INIT_FUNCTIONS[own_kind](config, "cpu")[0].cpu().numpy()
        own_factors = rope["rope_theta"] ** (-np.arange(pairs) / pairs) / frequencies
    if factors is None:
        if by_frequency:
            yield ROPE_FACTORS, "absent", f"the scaling {own_kind}"
    elif len(factors) != pairs:
        yield f"the length of {ROPE_FACTORS}", str(len(factors)), str(pairs)
    else:
        for at in np.flatnonzero(~np.isclose(factors, own_factors, rtol=1e-4, atol=0)):
            yield f"{ROPE_FACTORS}[{at}]", f"{factors[at]:.5g}", f"{own_factors[at]:.5g}"


def _table_conflicts(
    file: File, keys: dict[str, Any], config: Any
) -> Iterator[tuple[str, str, str]]:
    """These models have no RoPE, so those keys mean nothing."""
    for name, value in _table_settings(file, keys).items():
        if _shown(value) != _shown(getattr(config, name)):
            yield name, _shown(value), _shown(getattr(config, name))
    allowed = {key: own for key, own in _NEUTRAL.items() if not key.startswith(("expert", "rope"))}
    allowed |= {"expert_gating_func": (2, 0), "attention.sliding_window": (0,)}
    allowed["attention.scale"] = getattr(config, "qk_head_dim", config.head_dim) ** -0.5, 0
    for key, values in allowed.items():
        if key in keys and _shown(keys[key]) not in map(_shown, values):
            yield f"{file.architecture}.{key}", _shown(keys[key]), _shown(values[0])


def _conflicts(file: File, config: Any) -> Iterator[tuple[str, str, str]]:
    """Yields each setting that differs: its name, the file's value and the model's."""
    keys = _keys(file)
    if file.architecture in FAMILIES:
        yield from _table_conflicts(file, keys, config)
        return
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    allowed = _allowed(keys, config, head_dim)
    for key, value in keys.items():
        name = f"{file.architecture}.{key}"
        if key in allowed:
            if _shown(value) not in map(_shown, allowed[key]):
                yield name, _shown(value), _shown(allowed[key][0])
        elif key.startswith(("rope.scaling.", "ssm.")) and key not in _KNOWN:
            raise UnsupportedError(f"gguf: the key {name} is not supported")
    if file.architecture == OSS:
        yield from _oss_conflicts(config)
    yield from _rope_conflicts(file, config, head_dim)


def architecture_of(config: Any) -> str:
    if config.model_type not in _ARCHITECTURES:
        raise UnsupportedError(
            f"gguf: expected a model of {', '.join(_ARCHITECTURES)}, got {config.model_type}"
        )
    if config.model_type == "nemotron_h" and "moe" in config.layers_block_type:
        return NEMOTRON_MOE
    return _ARCHITECTURES[config.model_type]


def check(file: File, config: Any) -> None:
    """Refuses a file that the model of this config would not run as the file says."""
    if file.architecture != (expected := architecture_of(config)):
        raise ValueError(f"gguf: expected the architecture {expected}, got {file.architecture}")
    if conflict := next(_conflicts(file, config), None):
        raise ValueError(
            "gguf: {} is {} in the file, but {} in the config that the model is made from".format(
                *conflict
            )
        )
