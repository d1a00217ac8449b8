import pytest

from tests import tiny
from tokenloft_engine import Engine, EngineConfig, Request, SamplingParams

DEFAULTS = {"device": "cpu"}  # tests/gpu changes these to run the same tests on a GPU


def load(folder, **settings):
    return Engine.load(folder, EngineConfig(**{"dtype": "float32", "kv_cache_tokens": 2048} | DEFAULTS | settings))


def greedy_request(name, prompt, count=8, params=None, **fields):
    options = {"max_tokens": count, "temperature": 0, "ignore_eos": True} | (params or {})
    return Request(str(name), prompt, SamplingParams(**options), **fields)


def scoring_request(name, prompt, **fields):
    return greedy_request(name, prompt, 0, {"logprobs": 0}, echo="", **fields)


def scores(output):
    return [entry.logprob for entry in output.logprobs[1:]]


@pytest.fixture
def engine(checkpoints):
    return load(checkpoints("llama"))


@pytest.fixture(scope="session")
def llama(checkpoints):
    return tiny.reference(checkpoints("llama"))
