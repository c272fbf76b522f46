"""Our FLOP formulas against what PyTorch counts while the models run."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.shapes import SMOLLM2
from snakelm.config import ModelConfig
from snakelm.models import architecture_of
from snakelm.train.samples import stack_examples

T5_SMALL = {"family": "t5", "layers": 6, "hidden_size": 512, "heads": 8, "vocab_size": 32128}
GPT2 = {"layers": 6, "hidden_size": 384, "heads": 12, "vocab_size": 50257}
SMALL = {"layers": 2, "hidden_size": 32, "heads": 4, "seq_length": 24, "vocab_size": 600}
GATED = {"family": "t5", "gated": True, "decoder_layers": 3, "kv_size": 5, "ffn_size": 50}
LLAMA = SMALL | {
    "family": "llama",
    "kv_heads": 2,
    "head_dim": 12,
    "qk_norm": True,
    "mlp_bias": True,
}


def counted(forward):
    with FlopCounterMode(display=False) as counter:
        forward().sum().backward()
    return counter.get_total_flops()


def ids(length):
    return torch.zeros(1, length, dtype=torch.int64, device="meta")


@pytest.mark.parametrize(
    "sizes",
    [
        SMALL,
        SMALL | {"family": "glm"},
        SMALL | {"family": "t5"},
        SMALL | GATED,
        LLAMA,
        GPT2,
        T5_SMALL,
    ],
    ids=["gpt2", "glm", "t5", "gated-t5", "llama", "gpt2-recipe", "t5-small"],
)
def test_flops_are_those_that_pytorch_counts_in_our_models(sizes):
    architecture = architecture_of(ModelConfig(**sizes))
    model, text = architecture.build(), torch.zeros(1, architecture.text_length).long().numpy()
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
    assert shapes == {name: weight.shape for name, weight in architecture.weights.items()}
    example = stack_examples(architecture, text, 0, range(1))
    parts = {k: torch.from_numpy(v).to("meta") for k, v in example.items() if k != "labels"}
    tokens = parts.pop("tokens")
    model(tokens, **parts)  # the first call tries the attention kernel
    assert counted(lambda: model.logits(model(tokens, **parts))) == architecture.flops_per_sample


def test_only_the_chosen_experts_count():
    """On real tensors, since the router decides the matmuls' sizes."""
    experts = {"experts": 6, "expert_ffn_size": 20, "shared_experts": 2, "mlp_bias": False}
    architecture = architecture_of(ModelConfig(**LLAMA | experts))
    mixture = architecture.build().to_empty(device="cpu").blocks["0"].mlp
    for parameter in mixture.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    x = torch.randn(1, 24, 32, requires_grad=True)
    assert counted(lambda: mixture(x, None, None)) == 3 * architecture.spec.experts[0].flops(24)


def test_t5_small_costs_what_it_does_in_transformers():
    ours = architecture_of(ModelConfig(**T5_SMALL, target_length=128))
    with torch.device("meta"):
        config = transformers.T5Config(attn_implementation="eager", use_cache=False)
        model = transformers.T5ForConditionalGeneration(config)
    seen = torch.zeros(1, 1, 128, 128, device="meta")
    flops = counted(
        lambda: model(ids(1024), decoder_input_ids=ids(128), decoder_attention_mask=seen).logits
    )
    assert ours.flops_per_sample == flops == 208_926_670_848
    assert ours.parameters == model.num_parameters() == 60_506_624


def test_smollm2_costs_what_it_does_in_transformers():
    ours = architecture_of(ModelConfig(**SMOLLM2, seq_length=2048))
    sizes = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    with torch.device("meta"):
        config = transformers.LlamaConfig(
            **sizes, attn_implementation="eager", tie_word_embeddings=True
        )
        model = transformers.LlamaForCausalLM(config)
    seen = torch.zeros(1, 1, 2048, 2048, device="meta")
    flops = counted(lambda: model(ids(2048), attention_mask=seen, use_cache=False).logits)
    assert ours.flops_per_sample == flops
    assert ours.parameters == model.num_parameters() == 134_515_008


def test_causal_flops_leave_out_the_keys_before_a_window():
    """A score on the mask's edge counts as half, as in Megatron-LM's formula."""
    model = architecture_of(ModelConfig(**LLAMA, sliding_window=5, full_attention_layers=1))
    age = torch.arange(24)[:, None] - torch.arange(24)
    hidden = [(age < 0).sum() + (age == 0).sum() / 2] * 2 + [(age > 5).sum() + (age == 5).sum() / 2]
    assert model.flops_per_sample - model.flops_per_sample_causal == 3 * 4 * 48 * sum(hidden)


def test_the_other_conventions():
    gpt2 = architecture_of(ModelConfig(**GPT2))
    assert gpt2.flops_per_sample == 212_902_871_040
    # Megatron-LM's formula, with the padded vocabulary.
    s, layers, h, v = 1024, 6, 384, 50304
    assert gpt2.flops_per_sample_causal == s * (72 * layers * h**2 + 6 * layers * s * h + 6 * h * v)
    assert gpt2.flops_per_sample_6n == 6 * 30_357_504 * s
    assert gpt2.hardware_flops_per_sample(recompute=False) == gpt2.flops_per_sample
    recomputed = s * (96 * layers * h**2 + 16 * layers * s * h + 6 * h * v)
    assert gpt2.hardware_flops_per_sample(recompute=True) == recomputed

    t5 = architecture_of(ModelConfig(**T5_SMALL, target_length=128))
    assert t5.flops_per_sample - t5.flops_per_sample_causal == 3 * 201_326_592 // 2
