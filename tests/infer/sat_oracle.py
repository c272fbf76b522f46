"""A script: SwissArmyTransformer's GLM130B with random weights, and its logits for some inputs.

The library changes global state and expects CUDA, so it is patched here, in a process of its own.
"""

import sys
import types

import torch
import torch.distributed as dist


def main(question, answer):
    sizes, inputs = torch.load(question)
    triton_rotary = types.ModuleType("triton_rotary")
    triton_rotary.apply_rotary_emb = triton_rotary.apply_rotary = None
    sys.modules["sat.model.position_embedding.triton_rotary"] = triton_rotary
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.half = lambda self: self  # it would round the attention probabilities

    from sat import mpu
    from sat.model.official.glm130B_model import GLM130B

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mpu.initialize_model_parallel(1)
    options = {"layernorm_order": "post", "fp16": False, "skip_init": True}
    model = GLM130B(GLM130B.get_args(**sizes, **options, model_parallel_size=1)).float().eval()
    for layer in model.transformer.layers:
        layer.attention.register_forward_pre_hook(lambda _, given: (given[0], given[1].bool()))

    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(name.endswith("layernorm.weight")), 0.2)
        logits = [model(ids, positions, hidden)[0][0] for ids, positions, hidden in inputs]
    torch.save((dict(model.state_dict()), logits), answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
