"""A small GPT-2 whose every weight matters, with a tokenizer of single bytes."""

from pathlib import Path

import tokenizers
import torch

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.export import Export
from snakelm.checkpoint.formats.base import Layout
from snakelm.checkpoint.formats.native import NativeWriter
from snakelm.checkpoint.writing import Journal, write_files
from snakelm.config import ModelConfig
from snakelm.models import architecture_of, family_of
from snakelm.tokenizers.tokenizer import Tokenizer

END_ID = 256
CONFIG = ModelConfig(layers=2, hidden_size=32, heads=4, ffn_size=48, seq_length=40, vocab_size=257)
GLM = ModelConfig(family="glm", layers=2, hidden_size=32, heads=4, seq_length=40, vocab_size=263)
LLAMA = ModelConfig(
    family="llama",
    layers=2,
    hidden_size=48,
    heads=6,
    kv_heads=2,
    head_dim=16,
    ffn_size=80,
    seq_length=40,
    vocab_size=257,
    qk_norm=True,
    qkv_bias=True,
    sliding_window=5,
    full_attention_layers=1,
)
MIXTURE = LLAMA.model_copy(
    update={"layers": 3, "dense_layers": [1], "experts": 8, "expert_ffn_size": 24}
    | {"shared_experts": 1}
)


class RandomWeights:
    """Unlike a new model's, its biases are not zero and its gains are not one."""

    def __init__(self, config=CONFIG):
        self.architecture = architecture_of(config)
        stream = torch.Generator().manual_seed(0)
        self.tensors = {}
        for name, weight in self.architecture.weights.items():
            values = weight.mean + 0.3 * torch.randn(weight.shape, generator=stream)
            values[weight.real_rows or len(values) :] = 0
            self.tensors[name] = values

    def read(self, name, box):
        return self.tensors[name][tuple(slice(axis.start, axis.stop) for axis in box)]

    def logits(self, ids, **keywords):
        """From the model as training runs it, with no cache."""
        model = self.architecture.build()
        model.load_state_dict(self.tensors, assign=True)
        with torch.no_grad():
            return model.logits(model(torch.as_tensor(ids), **keywords))

    def save(self, folder, companions=None):
        folder.mkdir(parents=True)
        writer = NativeWriter(Export(self), Layout(shard_bytes=30_000))
        files = writer.files()
        write_files(writer.export, files, folder, Journal())
        writer.describe(folder, files, companions or Companions(byte_tokenizer()))
        return folder


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    ids = {token: number for number, token in enumerate([*alphabet, "<|endoftext|>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(backend, "<|endoftext|>", Path("bytes"))


def t5_config(**changes):
    """For the byte tokenizer and 100 sentinels. A head is not hidden size / heads wide."""
    sizes = {"layers": 2, "decoder_layers": 3, "hidden_size": 32, "heads": 4, "kv_size": 12}
    sizes |= {"ffn_size": 48, "seq_length": 40, "position_buckets": 8, "position_distance": 12}
    config = ModelConfig(family="t5", **sizes | changes)
    return family_of(config).complete(config, byte_tokenizer())
