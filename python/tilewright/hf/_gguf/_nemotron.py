"""What the files of Nemotron-H have of their own: their settings, and their tensors' names."""

import re
from collections.abc import Callable
from typing import Any

from ._file import File

DENSE, WITH_EXPERTS = ARCHITECTURES = "nemotron_h", "nemotron_h_moe"

_NAMES = {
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
# The config's attribute for each key.
_SIZES = {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "ssm_state_size",
    "ssm.group_count": "n_groups",
    "ssm.time_step_rank": "mamba_num_heads",
}
# A layer is known by one of its tensors.
_KINDS = {
    "ssm_out": "linear_attention",
    "attn_output": "full_attention",
    "ffn_down_exps": "moe",
    "ffn_down": "mlp",
}
# The sizes that are the number of a tensor's columns.
_COLUMNS = {
    "intermediate_size": "ffn_down",
    "moe_intermediate_size": "ffn_down_exps",
    "moe_shared_expert_intermediate_size": "ffn_down_shexp",
    "moe_latent_size": "ffn_latent_up",
}


def name_for(parameter: str) -> str:
    found: Any = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", parameter)
    layer, stem, suffix = found.groups("")
    return str(f"blk.{layer}." * bool(layer) + _NAMES.get(stem, stem) + suffix)


def _kind_of(file: File, layer: int) -> str:
    for name, kind in _KINDS.items():
        if f"blk.{layer}.{name}.weight" in file.tensors:
            return kind
    raise ValueError(f"gguf: {file.path} has no mixer, attention or MLP in layer {layer}")


def settings(
    file: File, keys: dict[str, Any], layers: int, size: Callable[..., int]
) -> dict[str, Any]:
    """Returns attributes of the config. `size` reads a key, which may have a default."""
    found: dict[str, Any] = {name: size(key) for key, name in _SIZES.items()}
    found["mamba_head_dim"] = size("ssm.inner_size") // found["mamba_num_heads"]
    found["layers_block_type"] = [_kind_of(file, layer) for layer in range(layers)]
    found |= {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}
    tensors = {name.split(".", 2)[-1]: tensor for name, tensor in file.tensors.items()}
    found |= {"use_conv_bias": "ssm_conv1d.bias" in tensors, "mlp_bias": "ffn_up.bias" in tensors}
    for attribute, name in _COLUMNS.items():
        if tensor := tensors.get(f"{name}.weight"):
            found[attribute] = tensor.shape[-1]
    if file.architecture == WITH_EXPERTS:
        found["n_routed_experts"] = size("expert_count")
        found["num_experts_per_tok"] = size("expert_used_count")
        found["norm_topk_prob"] = bool(keys.get("expert_weights_norm", False))
        found["routed_scaling_factor"] = keys.get("expert_weights_scale") or 1.0
        found["n_group"] = size("expert_group_count") if keys.get("expert_group_count") else 1
        found["topk_group"] = size("expert_group_used_count") if found["n_group"] > 1 else 1
    return found
