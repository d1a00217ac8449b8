"""Chooses the next token for a batch of rows. A row pays only for the options that it uses."""

import numpy as np
import torch
from torch import Tensor

from tokenloft_engine.request import TokenLogprob
from tokenloft_engine.sampling import filters
from tokenloft_engine.sampling.adjustments import Adjustments
from tokenloft_engine.sampling.logprobs import Scores
from tokenloft_engine.sampling.sampler import Row
from tokenloft_kernels import Backend, Download, Truncation, Upload, sampling

NO_TOKEN = -1
Sampled = tuple[int, TokenLogprob | None]
_COLDEST = 1e-5  # below this, dividing by the temperature overflows and the result is greedy anyway


class BatchSampler:
    """In three stages, so that a device never waits for the host: made before the upload, `launch`, and `read`."""

    tokens: Tensor  # [rows] int32 on the device, after `launch`

    def __init__(self, backend: Backend, rows: list[Row], vocabulary: int, upload: Upload) -> None:
        params = [sampler.params for sampler, _ in rows]
        self._backend, self._adjustments = backend, Adjustments(rows, upload)
        self._truncation = Truncation(
            temperature=np.array([each.temperature * (each.temperature >= _COLDEST) for each in params], np.float32),
            top_k=np.array([each.top_k if 0 < each.top_k < vocabulary else 0 for each in params], np.int32),
            top_p=np.array([each.top_p for each in params], np.float32),
            min_p=np.array([each.min_p for each in params], np.float32),
        )
        quantiles, chances = zip(*(sampler.uniforms(len(guessed)) for sampler, guessed in rows), strict=True)
        self._quantiles = np.array(quantiles)
        self._settings = [upload.add(column) for column in (*self._truncation, self._quantiles)]
        self._dynamic = {row: each for row, each in enumerate(params) if each.dynatemp_max}
        self._filters = [
            (row, *active) for row, each in enumerate(params) for active in filters.active_filters(each, chances[row])
        ]
        self._alternatives = {row: each.logprobs for row, each in enumerate(params) if each.logprobs is not None}
        self._scored_rows = upload.add(np.array(list(self._alternatives))) if self._alternatives else None
        self._scores: Scores | None = None

    def launch(self, logits: Tensor, download: Download) -> None:
        """On a back end that queues its work, leaves `logits` as they are, so that sampling can be tried again."""
        raw = logits[self._scored_rows()] if self._scored_rows else None
        if self._backend.queues_work or logits.dtype != torch.float32:
            logits = logits.to(torch.float32, copy=True)
        self._adjustments.apply(logits)
        for row, params in self._dynamic.items():
            bounds = params.dynatemp_min, params.dynatemp_max
            temperature = filters.dynamic_temperature(logits[row], *bounds, params.dynatemp_exponent)
            self._settings[0]()[row] = temperature * (temperature >= _COLDEST)  # on the host, that is the array itself

        self.tokens = self._choose_on_device(logits) if self._backend.queues_work else self._choose_on_host(logits)
        self._tokens = download.add(self.tokens)
        if self._scored_rows and raw is not None:
            tokens = self.tokens[self._scored_rows()].clamp_(min=0)
            self._scores = Scores(raw, tokens, list(self._alternatives.values()), download)

    def read(self) -> list[Sampled]:
        """Each row's token, or NO_TOKEN if none is possible, with its logprob if asked for."""
        scores = dict(zip(self._alternatives, self._scores.read(), strict=True)) if self._scores else {}
        return [(token, scores.get(row)) for row, token in enumerate(self._tokens().tolist())]

    def _choose_on_host(self, logits: Tensor) -> Tensor:
        weights = self._filter(self._backend.probabilities(logits, self._truncation))
        return torch.from_numpy(np.array(self._backend.sample(weights, self._quantiles), np.int32))

    def _choose_on_device(self, logits: Tensor) -> Tensor:
        if not (self._truncation.temperature.any() or self._dynamic):  # no filter removes the only token
            return sampling.choose_best(logits).int()
        *settings, quantiles = (ticket() for ticket in self._settings)
        weights = sampling.probabilities(logits, *settings, ranks=sampling.needs_ranking(self._truncation))
        return sampling.sample(self._filter(weights), quantiles).int()

    def _filter(self, weights: Tensor) -> Tensor:
        for row, keeps, setting in self._filters:
            weights[row] *= keeps(weights[row] / weights[row].sum(), setting)
        return weights
