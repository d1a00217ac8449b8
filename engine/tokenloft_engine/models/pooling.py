"""How a sequence's hidden states become one embedding."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenloft_engine.errors import ModelError, RequestError

_MODES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}


@dataclass(frozen=True)
class Pooling:
    mode: str
    normalize: bool = True
    max_length: int | None = None

    @classmethod
    def load(cls, folder: Path, causal: bool) -> "Pooling":
        """As the folder's sentence-transformers files say. Without them: a decoder's last token, an encoder's mean."""
        if not (folder / "modules.json").is_file():
            return cls("lasttoken" if causal else "mean")
        modules = {
            each["type"].rpartition(".")[2]: each["path"] for each in json.loads((folder / "modules.json").read_bytes())
        }
        if unknown := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise ModelError(f"The sentence-transformers module {', '.join(sorted(unknown))} is not supported.")
        settings = json.loads((folder / modules["Pooling"] / "config.json").read_bytes())
        chosen = [
            key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
        ]
        mode = settings.get("pooling_mode") or next((mode for mode, flag in _MODES.items() if [flag] == chosen), chosen)
        if not isinstance(mode, str) or mode not in _MODES:
            raise ModelError(f"The pooling {mode} is not supported. Known: {', '.join(_MODES)}.")
        limits = folder / "sentence_bert_config.json"
        max_length = json.loads(limits.read_bytes()).get("max_seq_length") if limits.is_file() else None
        return cls(mode, "Normalize" in modules, max_length)

    @property
    def needs_every_token(self) -> bool:
        return self.mode != "lasttoken"

    def accumulate(self, so_far: Tensor | None, hidden: Tensor, start: int) -> Tensor:
        """Takes in the states from position `start` on. A sequence that was pre-empted begins again at 0."""
        earlier = [so_far[None]] if so_far is not None and start else []
        states = torch.cat([*earlier, hidden.float()])
        if self.mode in ("mean", "max"):
            return states.sum(0) if self.mode == "mean" else states.amax(0)
        return states[0 if self.mode == "cls" else -1]

    def finish(self, pooled: Tensor, tokens: int) -> tuple[float, ...]:
        if not pooled.isfinite().all():
            raise RequestError("The model's output is not finite.")
        pooled = pooled / tokens if self.mode == "mean" else pooled
        return tuple((torch.nn.functional.normalize(pooled, dim=0) if self.normalize else pooled).tolist())
