from itertools import product

import torch
from attention_oracle import BIASED, GROUPED, KINDS, assert_like_textbook, problem
from elementwise_oracle import NAMES, assert_like_plain
from experts_oracle import ROUTINGS, assert_like_each_token
from gpu.on_device import DEVICE, Case

from snakelm.kernels import AttentionFeatures
from snakelm.kernels.attention import ATTENTION, BIASED_ATTENTION, shared_bias
from snakelm.kernels.attention_probe import probe_attention
from snakelm.kernels.grouped import GroupedMatmul, Loop, has_grouped_matmul
from snakelm.kernels.linear import METHODS, available_methods
from snakelm.kernels.quantized import quantize

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Kernels(Case):
    def test_attention_of_either_kind_gives_the_textbooks_output_and_gradients(self):
        for kind, dtype in product(KINDS, DTYPES):
            features = AttentionFeatures(
                16,
                prefix_lm=kind == "context",
                biased=(is_biased := kind in BIASED),
                group_size=3 if kind in GROUPED else 1,
                window=kind in ("window", "both"),
                documents=kind in ("documents", "both"),
            )
            probed = probe_attention(DEVICE, dtype, features)
            for way in {probed, "plain"}:
                with self.subTest(kind=kind, dtype=str(dtype), way=way):
                    query, key, value, mask = inputs = problem(kind, 264, 16, dtype, DEVICE)
                    if is_biased:
                        query.detach().mul_(0.25)  # T5's scores are not scaled
                        attend = BIASED_ATTENTION[way]
                        bias = mask if kind == "cross" else shared_bias(attend, mask, 264)
                        output = attend(query, key, value, bias, 0.0)
                    else:
                        output = ATTENTION[way](query, key, value, 0.0, mask)
                    assert_like_textbook(output, *inputs, 1.0 if is_biased else 0.25)

    def test_rms_norm_swiglu_and_rope_give_what_their_plain_forms_do_in_fp64(self):
        for name, dtype in product(NAMES, DTYPES):
            with self.subTest(name, dtype=str(dtype)):
                assert_like_plain(name, 128, dtype, DEVICE)

    def test_the_experts_matmuls_give_those_of_each_token_in_fp64(self):
        for dtype in DTYPES:
            has_kernel = DEVICE.type == "cpu" or has_grouped_matmul(DEVICE, dtype)
            for kind, routing in product([Loop, GroupedMatmul][: 1 + has_kernel], ROUTINGS):
                with self.subTest(kind.__name__, routing=routing, dtype=str(dtype)):
                    assert_like_each_token(kind, routing, dtype, DEVICE)

    def test_quantised_matmuls_give_those_of_the_expanded_weight(self):
        noise = torch.randn(303, 256, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        for dtype, bits in product(DTYPES, (8, 4)):
            x, weight = noise[:3].to(dtype), quantize(noise[3:].to(dtype), bits, 4)
            expected = x.double() @ weight.dequantize(torch.float64).T
            for name, method in available_methods(DEVICE, dtype, bits, METHODS).items():
                with self.subTest(method=name, dtype=str(dtype)):
                    error = method.multiply(x, method.prepare(weight), None) - expected
                    finest = 2**-15 if method.native else 1e-5  # in C, x is rounded to 16 bits
                    assert error.norm() <= max(finest, torch.finfo(dtype).eps) * expected.norm()
