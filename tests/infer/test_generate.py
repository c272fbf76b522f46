import os
import subprocess
import sys

import pytest
import torch
from helpers import SNAKELM, refused, snakelm
from infer.tiny_model import END_ID, RandomWeights
from transformers import AutoModelForCausalLM, AutoTokenizer

from snakelm.checkpoint.convert import convert
from snakelm.checkpoint.detect import find_model
from snakelm.config import InferenceConfig
from snakelm.core.errors import UserError
from snakelm.core.stop import SCRATCH_VARIABLE
from snakelm.infer.generate import generate

GPT2 = "openai-community/gpt2"
PROMPTS = ["The Congress", "We must work together, as we have before, to", ""]


def ids_in(path):
    return [[int(word) for word in line.split(" ")] for line in path.read_text().splitlines()]


def ids_of(generated):
    return [sample.prompt_ids + sample.completion_ids for sample in generated.samples]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return RandomWeights().save(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="module")
def expected():
    """transformers' ids and text, for each prompt alone."""
    folder = find_model(GPT2).folder
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    starts = [tokenizer(prompt).input_ids or [tokenizer.eos_token_id] for prompt in PROMPTS]
    options = {"max_new_tokens": 12, "do_sample": False}
    ids = [model.generate(torch.tensor([start]), **options)[0].tolist() for start in starts]
    return ids, tokenizer.batch_decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_gpt2_gives_the_tokens_of_transformers_in_a_batch(expected, ranks, tmp_path):
    flags = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    flags += ["--greedy", "--max-new-tokens", 12, "--dtype", "fp32", "--device", "cpu"]
    done = snakelm("generate", GPT2, *flags, "--tp", ranks, "--out", tmp_path / "out")
    ids, texts = expected
    assert ids_in(tmp_path / "out") == ids
    assert done.stdout == "\n\n".join(texts) + "\n"
    assert "tokens/s" in done.stderr


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_gpt2_gives_the_tokens_of_transformers_alone(expected, ranks):
    settings = InferenceConfig(prompts=PROMPTS[:1], greedy=True, max_new_tokens=12, tensor=ranks)
    assert ids_of(generate(GPT2, settings, device="cpu")) == expected[0][:1]


def test_a_sample_does_not_depend_on_ranks_or_format(tiny, tmp_path):
    """The last of four ranks holds nothing but padding of the vocabulary."""
    convert(tiny, tmp_path / "export", "hf")
    settings = {"prompts": ["one", "", "and another"], "temperature": 2.0, "max_new_tokens": 20}
    alone = generate(tiny, InferenceConfig(**settings), device="cpu")
    assert alone.samples[1].prompt_ids == [END_ID]
    assert [sample.prompt for sample in alone.samples] == settings["prompts"]
    for model, layout in (tiny, {"tensor": 2}), (tmp_path / "export", {"tensor": 4}):
        shared = generate(model, InferenceConfig(**layout, **settings), device="cpu")
        assert shared.samples == alone.samples


@pytest.mark.slow
def test_under_a_launcher_only_the_first_rank_prints_and_writes(tiny, tmp_path):
    (tmp_path / "ids.csv").write_text("5, 80,200\n\n17\n")
    command = [*SNAKELM, "generate", tiny, "--start-ids", "ids.csv", "--tp", "2", "--device", "cpu"]
    # The ranks meet through a file and talk over loopback.
    env = {"WORLD_SIZE": "2", SCRATCH_VARIABLE: str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [*command, "--out", f"out-{rank}"],
            cwd=tmp_path,
            env=os.environ | env | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for rank in range(2)
    ]
    first, second = (rank.communicate(timeout=300)[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0], first + second
    assert b"prefill" in first and not second and not (tmp_path / "out-1").exists()
    alone = generate(tiny, InferenceConfig(), start_ids=[[5, 80, 200], [17]], device="cpu")
    assert ids_in(tmp_path / "out-0") == ids_of(alone)


def test_a_model_without_a_tokenizer_takes_ids(tiny, tmp_path, capsys):
    convert(tiny, tmp_path / "bare", "hf")
    (tmp_path / "bare" / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"no tokenizer.*--start-ids"):
        generate(tmp_path / "bare", InferenceConfig())
    (sample,) = generate(tmp_path / "bare", InferenceConfig(), start_ids=[[7] * 37]).samples
    assert (sample.prompt + sample.completion).split() == ["7"] * 37 + [
        str(token) for token in sample.completion_ids
    ]
    assert len(sample.completion_ids) == 3
    assert "room for 3 new tokens after prompt 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "csv", "message"),
    [
        ([], None, "one of --prompt, --prompts-file and --start-ids"),
        (["--prompt", "a", "--pp", 3], None, "2 layers cannot fill 3 pipeline stages"),
        (["--prompt", "a", "--tp", 3], None, "heads (4) is not divisible by --tp (3)"),
        (["--prompt", "a", "--prompt", "b" * 40, "--tp", 2], None, "prompt 2 has 40 tokens"),
        (["--prompt", "a", "--heads", 2], None, "records 4 heads"),
        (["--prompt", "a", "--top-p", 5], None, "top_p: should be less than or equal to 1"),
        (["--prompt", "a", "--gemm-profile", "none.json"], None, "cannot read none.json"),
        ([], "1, 2\n3, 257\n", "prompt 2 has the id 257"),
        ([], "1, 2\n3, x\n", "ids.csv, line 2: 'x'"),
    ],
)
def test_mistakes_are_refused(tiny, tmp_path, flags, csv, message):
    if csv:
        (tmp_path / "ids.csv").write_text(csv)
        flags = ["--start-ids", "ids.csv"]
    assert message in refused("generate", tiny, *flags, "--out", "out", cwd=tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_hub_model_that_cannot_be_had_is_named(tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert f"{GPT2} is not a folder here" in refused("generate", GPT2, "--prompt", "a", env=env)


def test_the_launching_process_does_not_wait_for_torch():
    code = "import sys, snakelm.steps.inference; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
