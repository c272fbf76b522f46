"""What Megatron, transformers and DeepSpeed call a run's settings, to point a user to ours."""

# Theirs, by the key of ours that takes the same value.
_SAME = {
    "model.layers": "num_hidden_layers num_layers n_layer n_layers",
    "model.hidden_size": "n_embd d_model dim hidden_dim",
    "model.heads": "num_attention_heads num_heads n_head n_heads",
    "model.kv_heads": "num_key_value_heads num_query_groups n_kv_heads num_kv_heads",
    "model.head_dim": "kv_channels head_size",
    "model.rope_theta": "rotary_base rope_base",
    "model.qkv_bias": "add_qkv_bias",
    "model.qk_norm": "qk_layernorm",
    "model.tied_head": "tie_word_embeddings",
    "model.sliding_window": "window_size",
    "model.ffn_size": "ffn_hidden_size intermediate_size n_inner d_ff",
    "model.experts": "num_experts num_local_experts n_routed_experts",
    "model.experts_per_token": "num_experts_per_tok moe_router_topk",
    "model.expert_ffn_size": "moe_intermediate_size moe_ffn_hidden_size",
    "model.shared_experts": "n_shared_experts num_shared_experts",
    "model.dense_layers": "mlp_only_layers",
    "model.normalize_top_k": "norm_topk_prob",
    "model.seq_length": "seq_len max_seq_length max_seq_len block_size context_length",
    "model.max_positions": "max_position_embeddings n_positions",
    "model.family": "model_type",
    "model.activation": "activation_function hidden_act",
    "model.norm_epsilon": "layer_norm_epsilon layer_norm_eps layernorm_epsilon rms_norm_eps",
    "model.init_std": "initializer_range init_method_std",
    "model.attention_dropout": "attn_pdrop",
    "model.embedding_dropout": "embd_pdrop",
    "model.residual_dropout": "resid_pdrop hidden_dropout",
    "train.steps": "train_iters max_steps max_iters",
    "train.epochs": "num_train_epochs num_epochs",
    "train.lr": "learning_rate",
    "train.decay": "lr_decay_style lr_scheduler_type",
    "train.decay_steps": "lr_decay_iters",
    "train.cooldown_steps": "lr_wsd_decay_iters num_decay_steps",
    "train.document_masks": "reset_attention_mask reset_position_ids",
    "train.z_loss": "z_loss_multiplier z_loss_coefficient",
    "train.warmup_steps": "lr_warmup_iters warmup_iters num_warmup_steps",
    "train.global_batch_size": "train_batch_size",
    "train.micro_batch_size": "per_device_train_batch_size train_micro_batch_size_per_gpu",
    "train.clip_grad_norm": "clip_grad max_grad_norm gradient_clipping grad_clip",
    "train.adam_epsilon": "adam_eps",
    "train.recompute": "activation_checkpointing gradient_checkpointing checkpoint_activations "
    "recompute_activations",
    "train.compile": "torch_compile",
    "train.eval_every": "eval_interval eval_steps",
    "train.eval_batches": "eval_iters",
    "train.save_every": "save_interval save_steps",
    "train.keep_checkpoints": "save_total_limit",
    "train.max_minutes": "exit_duration_in_mins",
    "parallel.data": "data_parallel_size dp",
    "parallel.tensor": "tensor_model_parallel_size tensor_parallel_size tp",
    "parallel.pipeline": "pipeline_model_parallel_size pipeline_parallel_size pp",
    "parallel.expert": "expert_model_parallel_size expert_parallel_size ep",
    "parallel.context": "context_parallel_size cp",
    "parallel.sequence": "sequence_parallel",
    "parallel.zero": "zero_stage",
    "data.prefix": "data_path",
    "data.text_key": "json_keys text_column text_field",
    "inference.beams": "num_beams beam_width",
    "weights": "model_name_or_path pretrained_model_name_or_path",
}
_OTHERWISE = {
    "Accumulation follows from train.global_batch_size and train.micro_batch_size.": (
        "gradient_accumulation_steps grad_accum_steps accumulate_grad_batches"
    ),
    "Set model.family: llama, which has RMSNorm, rotary positions and SwiGLU.": (
        "swiglu normalization position_embedding_type use_rotary_position_embeddings"
    ),
    "Set train.balance_loss, whose scale is not every framework's.": (
        "router_aux_loss_coef moe_aux_loss_coeff aux_loss_alpha aux_loss aux_loss_coef"
    ),
    "The router has no z-loss. train.z_loss is on the output layer's logits.": (
        "router_z_loss router_z_loss_coef moe_z_loss_coeff"
    ),
    "List the layers without experts in model.dense_layers.": (
        "decoder_sparse_step first_k_dense_replace moe_layer_freq"
    ),
    "Set model.shared_experts, which counts in units of model.expert_ffn_size.": (
        "moe_shared_expert_intermediate_size shared_expert_intermediate_size"
    ),
    "Set model.rope_theta and model.rope_scaling.": "rope_parameters",
    "Set model.kv_heads, with family llama.": "group_query_attention",
    "Set model.tied_head, which means the opposite.": "untie_embeddings_and_output_weights",
    "Set train.precision to bf16 or fp16.": "bf16 fp16 mixed_precision torch_dtype",
    "Set train.attention: fused is flash attention.": (
        "use_flash_attn flash_attention attn_implementation"
    ),
    "Set parallel.zero to 1.": "use_distributed_optimizer",
    "Sampling is the default. For none, set inference.greedy.": "do_sample",
}
_ADVICE = {
    **{name: f"Here it is {ours}." for ours, names in _SAME.items() for name in names.split()},
    **{name: advice for advice, names in _OTHERWISE.items() for name in names.split()},
}
_VALUES = {
    "fused": "flash flash_attention flash_attention_2 sdpa",
    "plain": "eager math unfused",
    "llama": "mistral mixtral qwen2 qwen3 qwen3_moe",
    "wsd": "WSD warmup_stable_decay",
    "bf16": "bfloat16",
    "fp16": "float16 half",
    "fp32": "float32",
    "gelu_tanh": "gelu_new gelu_pytorch_tanh",
}


def advice_on_key(key: str) -> str | None:
    return _ADVICE.get(key.lstrip("-").replace("-", "_").lower())


def our_value(value: object) -> str | None:
    return next((ours for ours, names in _VALUES.items() if value in names.split()), None)
