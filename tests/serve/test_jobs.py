"""What requests become for an unusual model: 12 ids, no tokenizer, and settings of its own."""

import itertools

import orjson
import pytest
from infer.tiny_model import CONFIG, RandomWeights

from snakelm.checkpoint.companions import Companions
from snakelm.config import InferenceConfig
from snakelm.config.generation import Generation
from snakelm.serve.jobs import jobs_of
from snakelm.serve.requests import ApiError, CompletionBody, parse
from snakelm.serve.served import Options, Served


def first_job(folder, own_keys, **body):
    if not (model := folder / "model").exists():
        weights = RandomWeights(CONFIG.model_copy(update={"vocab_size": 12}))
        weights.save(model, Companions(generation=Generation(keys=own_keys)))
    served = Served(str(model), InferenceConfig(max_new_tokens=8), Options())
    parsed = parse(CompletionBody, orjson.dumps({"prompt": [1]} | body))
    return jobs_of(parsed, served, 100, itertools.count())[0]


def test_a_job_asks_for_no_more_than_there_is(tmp_path):
    job = first_job(tmp_path, {}, logprobs=20)
    assert (job.top, job.max_tokens) == (12, 8)


def test_several_choices_are_samples_even_of_a_greedy_model(tmp_path):
    assert first_job(tmp_path, {"do_sample": False}).settings["greedy"]
    assert not first_job(tmp_path, {"do_sample": False}, n=2).settings["greedy"]


def test_sampling_that_is_not_implemented_leaves_greedy_search(tmp_path):
    own = {"do_sample": True, "min_p": 0.1}
    assert first_job(tmp_path, own, temperature=0).settings["greedy"]
    with pytest.raises(ApiError, match="temperature 0"):
        first_job(tmp_path, own)
