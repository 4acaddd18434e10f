"""The files of Nemotron-H and Kimi Linear, which have no RoPE. Tables give their settings and their
tensors' names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._file import File

NEMOTRON, NEMOTRON_MOE, KIMI = "nemotron_h", "nemotron_h_moe", "kimi-linear"
Size = Callable[..., int]  # Reads a key, which may have a default.


@dataclass(frozen=True)
class Family:
    model_type: str
    epsilon: str  # The config's name for it.
    names: dict[str, str]  # The file's name for each parameter, without its layer and suffix.
    sizes: dict[str, str]  # The config's attribute for each key.
    columns: dict[str, str]  # The attributes that are the number of a tensor's columns.
    # The attributes that list each layer's kind, which is known by one of its tensors.
    kinds: dict[str, dict[str, str]]
    others: Callable[[dict[str, Any], dict[str, Any], Size], dict[str, Any]]

    def name_for(self, parameter: str) -> str:
        found: Any = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", parameter)
        layer, stem, suffix = found.groups("")
        return str(f"blk.{layer}." * bool(layer) + self.names.get(stem, stem) + suffix)

    def settings(self, file: File, keys: dict[str, Any], layers: int, size: Size) -> dict[str, Any]:
        """Returns attributes of the config."""
        found: dict[str, Any] = {name: size(key) for key, name in (_SIZES | self.sizes).items()}
        tensors = {name.split(".", 2)[-1]: tensor for name, tensor in file.tensors.items()}
        for attribute, name in self.columns.items():
            if tensor := tensors.get(f"{name}.weight"):
                found[attribute] = tensor.shape[-1]
        for attribute, kinds in self.kinds.items():
            found[attribute] = [_kind_of(file, layer, kinds) for layer in range(layers)]
        if "ffn_down_exps.weight" in tensors:
            found |= _routing(keys, size)
        return found | self.others(keys, tensors, size)


def _kind_of(file: File, layer: int, kinds: dict[str, str]) -> str:
    for name, kind in kinds.items():
        if f"blk.{layer}.{name}.weight" in file.tensors:
            return kind
    raise ValueError(f"gguf: {file.path} has none of {', '.join(kinds)} in layer {layer}")


def _routing(keys: dict[str, Any], size: Size) -> dict[str, Any]:
    groups = size("expert_group_count") if keys.get("expert_group_count") else 1
    return {
        "num_local_experts": size("expert_count"),
        "num_experts_per_tok": size("expert_used_count"),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "n_group": groups,
        "topk_group": size("expert_group_used_count") if groups > 1 else 1,
    }


def _nemotron(keys: dict[str, Any], tensors: dict[str, Any], size: Size) -> dict[str, Any]:
    found: dict[str, Any] = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}
    found["mamba_head_dim"] = size("ssm.inner_size") // size("ssm.time_step_rank")
    found |= {"use_conv_bias": "ssm_conv1d.bias" in tensors, "mlp_bias": "ffn_up.bias" in tensors}
    if "ffn_down_exps.weight" in tensors:
        found["norm_topk_prob"] = bool(keys.get("expert_weights_norm", False))
    return found


def _kimi(keys: dict[str, Any], tensors: dict[str, Any], size: Size) -> dict[str, Any]:
    heads = size("attention.head_count")
    return {
        "num_hidden_layers": size("block_count"),
        "num_key_value_heads": heads,  # The file counts the latent cache's one head.
        "linear_num_heads": heads,
        "qk_nope_head_dim": size("attention.key_length_mla") - size("rope.dimension_count"),
        "n_shared_experts": size("expert_shared_count", 1),
        "norm_topk_prob": bool(keys.get("expert_weights_norm", True)),
        "hidden_act": "silu",
    }


_SIZES = {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_COLUMNS = {"intermediate_size": "ffn_down", "moe_intermediate_size": "ffn_down_exps"}

_NEMOTRON_NAMES = {
    "model.embeddings": "token_embd", "model.norm_f": "output_norm", "lm_head": "output",
    "norm": "attn_norm", "mixer.norm": "ssm_norm", "mixer.in_proj": "ssm_in",
    "mixer.out_proj": "ssm_out", "mixer.conv1d": "ssm_conv1d", "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d", "mixer.dt_bias": "ssm_dt.bias", "mixer.q_proj": "attn_q",
    "mixer.k_proj": "attn_k", "mixer.v_proj": "attn_v", "mixer.o_proj": "attn_output",
    "mixer.up_proj": "ffn_up", "mixer.down_proj": "ffn_down", "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.experts.up_proj": "ffn_up_exps.weight", "mixer.shared_experts.up_proj": "ffn_up_shexp",
    "mixer.experts.down_proj": "ffn_down_exps.weight",
    "mixer.shared_experts.down_proj": "ffn_down_shexp",
    "mixer.fc1_latent_proj": "ffn_latent_down", "mixer.fc2_latent_proj": "ffn_latent_up",
}  # fmt: skip
_NEMOTRON = Family(
    "nemotron_h",
    "layer_norm_epsilon",
    _NEMOTRON_NAMES,
    {
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
    },
    _COLUMNS
    | {"moe_shared_expert_intermediate_size": "ffn_down_shexp", "moe_latent_size": "ffn_latent_up"},
    {
        "layers_block_type": {
            "ssm_out": "linear_attention",
            "attn_output": "full_attention",
            "ffn_down_exps": "moe",
            "ffn_down": "mlp",
        }
    },
    _nemotron,
)

_KIMI_ATTENTION = {
    "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "conv1d": "ssm_conv1d", "b_proj": "ssm_beta", "g_a_proj": "ssm_g_a", "g_b_proj": "ssm_g_b",
    "forget_gate.f_a_proj": "ssm_f_a", "forget_gate.f_b_proj": "ssm_f_b", "o_norm": "ssm_norm",
    "forget_gate.A_log": "ssm_a", "forget_gate.dt_bias": "ssm_dt.bias", "q_a_proj": "attn_q_a",
    "q_a_layernorm": "attn_q_a_norm", "q_b_proj": "attn_q_b", "kv_b_proj": "attn_kv_b",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa", "kv_a_layernorm": "attn_kv_a_norm",
}  # fmt: skip
_KIMI_NAMES = {
    "model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    **{f"self_attn.{own}": name for own, name in _KIMI_ATTENTION.items()},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
}  # fmt: skip
_KIMI = Family(
    "kimi_linear",
    "rms_norm_eps",
    _KIMI_NAMES,
    {
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.value_length_mla": "v_head_dim",
        "rope.dimension_count": "qk_rope_head_dim",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "kda.head_dim": "linear_head_dim",
    },
    _COLUMNS | {"q_lora_rank": "attn_q_b"},
    {
        "layer_types": {"ssm_beta": "linear_attention", "attn_kv_a_mqa": "full_attention"},
        "mlp_layer_types": {"ffn_down_exps": "sparse", "ffn_down": "dense"},
    },
    _kimi,
)
FAMILIES = {NEMOTRON: _NEMOTRON, NEMOTRON_MOE: _NEMOTRON, KIMI: _KIMI}
