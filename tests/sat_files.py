"""GLM checkpoints as SwissArmyTransformer saves them, built without snakelm's own code."""

import torch

LINEARS = ("query_key_value", "attention.dense", "dense_h_to_4h", "dense_4h_to_h")


def whole_shapes(layers, hidden, ffn, vocab):
    layer = {
        "input_layernorm": (hidden,),
        "attention.query_key_value": (3 * hidden, hidden),
        "attention.dense": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.dense_h_to_4h": (2 * ffn, hidden),
        "mlp.dense_4h_to_h": (hidden, ffn),
    }
    modules = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes = {"transformer.word_embeddings.weight": (vocab, hidden)}
    for name, shape in (modules | {"final_layernorm": (hidden,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[:1]}
    return shapes


def random_glm(layers=2, hidden=64, ffn=96, vocab=256, seed=0, std=0.3):
    """Whole fp16 tensors under SAT's names. No bias is zero and no gain is one."""
    stream = torch.Generator().manual_seed(seed)
    return {
        key: (std * torch.randn(shape, generator=stream) + key.endswith("norm.weight")).half()
        for key, shape in whole_shapes(layers, hidden, ffn, vocab).items()
    }


def shard_of(key, whole, tp, rank):
    if "dense_h_to_4h" in key:
        return torch.cat([half.chunk(tp)[rank] for half in whole.chunk(2)])
    if "query_key_value" in key or "word_embeddings" in key:
        return whole.chunk(tp)[rank].clone()
    if key.endswith(("attention.dense.weight", "dense_4h_to_h.weight")):
        return whole.chunk(tp, 1)[rank].clone(memory_format=torch.contiguous_format)
    return whole.clone()


def quantized_shard(shard, bits):
    """The stored bytes and scales, as GLM-130B's convert_tp.py makes them."""
    scale = (shard.abs().amax(1) / (2 ** (bits - 1) - 1)).half()
    values = torch.round(shard / scale[:, None]).to(torch.int8)
    if bits == 4:
        values = (values[:, 0::2] << 4) | (values[:, 1::2] & 0xF)
    return values, scale


def write_sat(root, layers=2, hidden=64, ffn=96, vocab=256, tp=8, bits=None, seed=0, std=0.3):
    """Write ROOT/latest and ROOT/49300/mp_rank_0X_model_states.pt; return the whole tensors.

    The files do not record the heads: any number that `tp` divides will do.
    """
    tensors = random_glm(layers, hidden, ffn, vocab, seed, std)
    (root / "49300").mkdir(parents=True)
    (root / "latest").write_text("49300")
    for rank in range(tp):
        module = {key: shard_of(key, whole, tp, rank) for key, whole in tensors.items()}
        for key in [key for key in module if key.removesuffix(".weight").endswith(LINEARS)]:
            if bits:
                module[key], module[f"{key}_scale"] = quantized_shard(module[key], bits)
        module["mixins.rotary-embedding.rotary_emb.inv_freq"] = torch.ones(4)
        torch.save({"module": module}, root / "49300" / f"mp_rank_{rank:02d}_model_states.pt")
    return tensors


def native_weights(tensors):
    """The same tensors under snakelm's names, with the two halves of GeGLU interleaved."""
    names = {
        "transformer.": "",
        "word_embeddings": "tokens",
        "layers": "blocks",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "mlp_norm",
        "final_layernorm": "final_norm",
        "query_key_value": "qkv",
        "dense_h_to_4h": "up",
        "dense_4h_to_h": "down",
        "dense": "out",
    }
    ours = {}
    for key, values in tensors.items():
        for old, new in names.items():
            key = key.replace(old, new)
        ours[key] = torch.stack(values.chunk(2), 1).flatten(0, 1) if ".up." in key else values
    return ours
