"""The step that takes the most memory, to measure how much is left for the KV cache."""

from tokenloft_engine.output import Generation
from tokenloft_engine.request import Request
from tokenloft_engine.runner import Runner
from tokenloft_engine.sampling.params import SamplingParams
from tokenloft_engine.sequence import Chunk, Sequence
from tokenloft_engine.step import Work
from tokenloft_engine.text.tokenizer import Tokenizer

_DEAREST = SamplingParams(top_p=0.5, logprobs=20)  # sorts each row of logits, and keeps a copy of it


def heaviest_step(runner: Runner, tokenizer: Tokenizer) -> Work:
    """Every seat and every token of the budget, with adapters. All of it writes to page 0, so one page is enough."""
    plan, model, work = runner.plan, runner.model, []
    spare = plan.max_tokens - plan.max_sequences
    for seat in range(plan.max_sequences):
        length = 1 + min(spare, model.max_length - 1)
        spare -= length - 1
        sequence = Sequence(Request(str(seat), (0,) * length, _DEAREST, embed=not model.generates), max_tokens=1)
        sequence.pages, sequence.adapter_slot = [0] * runner.pool.pages_for(length), int(model.generates)
        work.append((Chunk(sequence, 0, length), Generation(sequence, tokenizer)))
    return work
