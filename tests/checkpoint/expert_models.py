"""Tiny random mixtures of experts, as transformers builds them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 257}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
QWEN = {"model_type": "qwen3_moe", "num_experts": 6, "moe_intermediate_size": 24, "head_dim": 16}
EXPERT_MODELS = {
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": QWEN | {"num_experts_per_tok": 3, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_moe_unnormalized": QWEN
    | {"num_experts_per_tok": 2, "decoder_sparse_step": 2, "tie_word_embeddings": True}
    | {"use_sliding_window": True, "sliding_window": 7, "attention_bias": True},
}


def their_model(name, **keys):
    """One of EXPERT_MODELS, with other `keys` of config.json. `save_pretrained` makes a folder."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy(SIZES | EXPERT_MODELS[name] | keys))
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model
