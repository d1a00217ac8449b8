"""The same workload on `transformers.generate`, in float32, in this process."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenloft.benchmark.workloads import Measurement, Workload


class Transformers:
    def __init__(self, source: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def measure(self, workload: Workload, seed: str) -> Measurement:
        """Streams become the rows of a batch."""
        prompts, tokens, started = workload.prompts(seed), 0, time.perf_counter()
        for first in range(0, len(prompts), workload.streams):
            inputs = self._tokenizer(prompts[first : first + workload.streams], return_tensors="pt", padding=True)
            length = {"min_new_tokens": workload.max_tokens, "max_new_tokens": workload.max_tokens}
            output = self._model.generate(
                **inputs, **length, do_sample=False, pad_token_id=self._tokenizer.pad_token_id
            )
            made = output.numel() - inputs.input_ids.numel()
            tokens += int(inputs.attention_mask.sum()) if workload.counts == "prompt_tokens" else made
        return Measurement(tokens / (time.perf_counter() - started))
