"""The step that takes the most memory, to measure how much is left for the KV cache."""

from tokenloft_engine.execution.generation import Generation
from tokenloft_engine.execution.runner import ModelRunner
from tokenloft_engine.execution.step import ScheduledChunks
from tokenloft_engine.request import Request
from tokenloft_engine.sampling_params import SamplingParams
from tokenloft_engine.scheduling.sequence import Chunk, Sequence
from tokenloft_engine.text.tokenizer import Tokenizer

_MOST_MEMORY = SamplingParams(top_p=0.5, logprobs=20)  # samples in float32, and keeps a copy of each row of logits


def heaviest_step(runner: ModelRunner, tokenizer: Tokenizer) -> ScheduledChunks:
    """The most sequences and tokens that a step may have, with adapters. All write to page 0, so one is enough."""
    metadata, model, work = runner.metadata, runner.model, []
    spare = metadata.max_tokens - metadata.max_sequences
    for number in range(metadata.max_sequences):
        length = 1 + min(spare, model.max_length - 1)
        spare -= length - 1
        sequence = Sequence(Request(str(number), (0,) * length, _MOST_MEMORY, embed=not model.generates), max_tokens=1)
        sequence.pages.extend([0] * runner.pool.pages_for(length))
        sequence.adapter_slot = int(model.generates)
        sequence.state_slots = None, 0
        work.append((Chunk(sequence, 0, length), Generation(sequence, tokenizer)))
    return work
