import os
from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from gpu.on_device import DEVICE, Case
from infer.tiny_model import CONFIG, GLM, LLAMA, MIXTURE, RandomWeights, t5_config

from benchmarks.forcing import forced_logits
from snakelm.config import InferenceConfig
from snakelm.hardware.device import DTYPES
from snakelm.hardware.gemm_profile import GemmTiming
from snakelm.infer import forward, loading
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.kernels.linear import METHODS, available_methods
from snakelm.kernels.native import library
from snakelm.kernels.quantized import BITS

CONFIGS = (CONFIG, GLM, t5_config(), LLAMA)
PROMPTS = [[5, 80, 200, 7, 31, 2, 99], [17], [250, 3, 44]]
WAYS = ({"greedy": True}, {"temperature": 1.5, "top_p": 0.9}, {"beams": 3})
WAYS += ({"greedy": True, "speculate": True},)


def load(weights, dtype, quantize=None, device=DEVICE, timings=()):
    return load_model(weights, Workload.of(PROMPTS, 8), device, dtype, timings, quantize=quantize)


def prefer(name, product, workload, timings, available):
    return name if name in available else next(iter(available))


def prefer_expanding(gemm, workload, timings, available):
    return prefer(f"int{gemm.bits}-expand", gemm, workload, timings, available)


def decoder_of(model, weights, **settings):
    prompting = weights.architecture.prompting(None)
    prompting.end_ids.clear()
    prompts = [prompting.prepare(prompt) for prompt in PROMPTS]
    return Decoder(
        model, InferenceConfig(max_new_tokens=20, **settings), LogitsProcessors(prompting)
    ), prompts


@patch.object(forward, "WINDOW", 16)  # so that each sequence outgrows its first recording
class Decoding(Case):
    def test_graphed_steps_give_the_tokens_of_eager_ones(self):
        for config, way in product(CONFIGS, WAYS):
            weights = RandomWeights(config)
            model = load(weights, "fp32")
            for attention in {model.attention, "plain"}:
                with self.subTest(family=config.family, attention=attention, **way):
                    model = replace(model, attention=attention)
                    graphed, prompts = decoder_of(model, weights, **way)
                    eager, _ = decoder_of(model, weights, graph=False, **way)
                    assert graphed.uses_graph and not eager.uses_graph
                    assert graphed.complete(prompts) == eager.complete(prompts)

    def test_a_single_prompt_loses_no_precision_to_the_mask_that_recording_needs(self):
        weights = RandomWeights(CONFIG)
        for name, tensor in weights.tensors.items():
            tensor.mul_(4 if ".qkv." in name else 1)  # large scores, as in trained models
        errors, on_cpu = {}, load(weights, "fp32", device=torch.device("cpu"))
        expected = logits_of(on_cpu, weights, False, PROMPTS[:1])
        for graphed in (True, False):
            logits = logits_of(load(weights, "bf16"), weights, graphed, PROMPTS[:1])
            errors[graphed] = (logits - expected).norm()
        assert errors[True] <= 1.5 * errors[False]

    def test_steps_are_graphed_with_whichever_method_a_profile_picks(self):
        weights = RandomWeights(CONFIG)
        for dtype, quantize in product(("fp32", "bf16"), (None, "int8", "int4")):
            for name in available_methods(DEVICE, DTYPES[dtype], BITS.get(quantize), METHODS):
                won = GemmTiming(name="any", m=1, k=1, n=1, milliseconds={}, winner=name)
                with (
                    self.subTest(name, dtype=dtype),
                    patch.object(loading, "choose_method", partial(prefer, name)),
                ):
                    model = load(weights, dtype, quantize, timings=[won])
                    assert name in model.gemm_methods.values()
                    graphed, eager = (logits_of(model, weights, way) for way in (True, False))
                    bound = {"fp32": 1e-4, "bf16": 0.05}[dtype]
                    assert (graphed - eager).norm() <= bound * eager.norm()

    def test_graphed_steps_of_each_precision_give_logits_near_a_cpus(self):
        kinds = [("fp32", None), ("bf16", None), ("fp16", None), ("fp16", "int8"), ("fp32", "int4")]
        for config, (dtype, quantize) in product(CONFIGS, kinds):
            with (
                self.subTest(family=config.family, dtype=dtype, quantize=quantize),
                # As on a device. A CPU's default rounds the inputs of quantised matmuls.
                patch.object(loading, "choose_method", prefer_expanding),
            ):
                weights = RandomWeights(config)
                ours = logits_of(load(weights, dtype, quantize), weights, graphed=True)
                on_cpu = load(weights, "fp32", quantize, torch.device("cpu"))
                expected = logits_of(on_cpu, weights, graphed=False)
                bound = {"fp32": 1e-4, "fp16": 0.03, "bf16": 0.2}[dtype]
                assert (ours - expected).norm() <= bound * expected.norm()

    def test_experts_give_logits_near_a_cpus_and_are_graphed_only_there(self):
        """With all experts chosen, rounding cannot change a choice."""
        everyone = MIXTURE.model_copy(update={"experts_per_token": MIXTURE.experts})
        cases = [(MIXTURE, "fp32", None, 1e-4), (MIXTURE, "fp32", "int4", 1e-4)]
        cases += [(everyone, "bf16", None, 0.2), (everyone, "fp16", "int8", 0.03)]
        for config, dtype, quantize, bound in cases:
            with (
                self.subTest(dtype=dtype, quantize=quantize),
                # As on a device. The kernels in C round the inputs of quantised matmuls.
                patch.dict(os.environ, {library.SWITCH: "0"}),
            ):
                weights = RandomWeights(config)
                model = load(weights, dtype, quantize)
                assert decoder_of(model, weights)[0].uses_graph == (DEVICE.type == "cpu")
                on_cpu = load(weights, "fp32", quantize, torch.device("cpu"))
                expected = logits_of(on_cpu, weights, graphed=False)
                error = logits_of(model, weights, graphed=True) - expected
                assert error.norm() <= bound * expected.norm()


def logits_of(model, weights, graphed, prompts=PROMPTS):
    prompting = weights.architecture.prompting(None)
    prefixes = [prompting.prefix(prompting.prepare(prompt)) for prompt in prompts]
    return forced_logits(model, prefixes, range(20), graphed).cpu()
