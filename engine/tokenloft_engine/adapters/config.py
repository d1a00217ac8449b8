"""PEFT's adapter_config.json. An option that changes the result is implemented or refused, never ignored."""

import json
import math
import time
from typing import Any

import regex

from tokenloft_engine.errors import AdapterError

MAX_CONFIG_BYTES = 1 << 20
_PATTERN_SECONDS = 2.0  # for all of one adapter's patterns together
_MAX_PATTERN_LENGTH = 2000

_KINDS = {"LORA": "lora", "PROMPT_TUNING": "prompt", "P_TUNING": "prompt"}
_TYPES: dict[str, tuple[type, ...]] = {  # of the options that are implemented
    "r": (int,),
    "lora_alpha": (int, float),
    "use_rslora": (bool,),
    "use_dora": (bool,),
    "lora_bias": (bool,),
    "ensure_weight_tying": (bool,),
    "rank_pattern": (dict,),
    "alpha_pattern": (dict,),
    "target_modules": (str, list),
    "exclude_modules": (str, list),
    "modules_to_save": (list,),
    "layers_to_transform": (int, list),
    "num_virtual_tokens": (int,),
    "trainable_token_indices": (list, dict),
}
# Options that only describe the adapter, matter only in training, or repeat what the saved tensors show.
_WITHOUT_EFFECT = {
    *("auto_mapping", "inference_mode", "runtime_config", "layers_pattern", "fan_in_fan_out", "init_lora_weights"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "velora_config"),
    *("tokenizer_kwargs", "modules_to_tie", "target_modules_to_tie"),
}
# The other initializations also rewrite the base weights, which are not in the adapter.
_PLAIN_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig:
    def __init__(self, text: bytes) -> None:
        """`text` may be in any encoding that JSON allows, with or without a byte-order mark."""
        if len(text) > MAX_CONFIG_BYTES:
            raise AdapterError(f"adapter_config.json is larger than {MAX_CONFIG_BYTES} bytes.")
        try:
            options = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise AdapterError(f"adapter_config.json is not valid JSON: {error}") from None
        if not isinstance(options, dict):
            raise AdapterError("adapter_config.json must hold a JSON object.")
        self._options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._pattern_seconds = _PATTERN_SECONDS
        self._check()
        self.kind = _KINDS[options["peft_type"]]

    def get(self, name: str, default: Any = None) -> Any:
        return self._options.get(name, default)

    def rank(self, module: str) -> int:
        return int(self._by_pattern("rank_pattern", module, self.get("r", 8)))

    def scaling(self, module: str, rank: int) -> float:
        alpha = self._by_pattern("alpha_pattern", module, self.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would give this module a LoRA."""
        if self._lists("exclude_modules", module):
            return False
        targets, layers = self.get("target_modules", "all-linear"), self.get("layers_to_transform", [])
        if targets != "all-linear" and not self._lists("target_modules", module):
            return False
        if layers == [] or isinstance(targets, str) or module in targets:
            return True
        layer = next((int(part) for part in module.split(".") if part.isdecimal()), None)
        return layer in (layers if isinstance(layers, list) else [layers])

    def saves_whole(self, module: str) -> bool:
        return any(module.endswith(str(name)) for name in self.get("modules_to_save", []))

    def trainable_tokens(self, module: str, vocabulary: int) -> list[int]:
        """The tokens whose rows in this module were trained."""
        tokens = self.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((each for name, each in tokens.items() if module.endswith(name)), None)
        if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < vocabulary for token in tokens):
            raise AdapterError(
                f"trainable_token_indices must list tokens of {module}, from 0 to {vocabulary - 1}. "
                "Tokens that were added to the base model's vocabulary cannot be served."
            )
        return tokens

    def _check(self) -> None:
        if not isinstance(self.get("peft_type"), str) or self.get("peft_type") not in _KINDS:
            raise AdapterError(f"peft_type {self.get('peft_type')!r} is not supported: use {', '.join(_KINDS)}.")
        if self.get("task_type") not in (None, "CAUSAL_LM"):
            raise AdapterError(f"task_type {self.get('task_type')!r} is not supported: use CAUSAL_LM.")
        if self.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS:
            raise AdapterError(
                f"init_lora_weights {self.get('init_lora_weights')!r} is not supported: it changes the base weights. "
                "Convert the adapter with save_pretrained(path_initial_model_for_weight_conversion=...)."
            )
        for name, value in self._options.items():
            if name in _TYPES and type(value) not in _TYPES[name]:
                raise AdapterError(f"{name} in adapter_config.json cannot be {json.dumps(value)[:80]}.")
            # PEFT turns variants on with a flag or a nested value. Other values only tune or describe.
            if name not in _TYPES and name not in _WITHOUT_EFFECT and isinstance(value, bool | list | dict) and value:
                raise AdapterError(f"The PEFT option {name} is not supported.")
        numbers = {"lora_alpha": [self.get("lora_alpha", 8)]}
        for name, values in (
            numbers | {each: self.get(each, {}).values() for each in ("rank_pattern", "alpha_pattern")}
        ).items():
            if not all(type(value) in (int, float) and abs(value) < 1e30 for value in values):
                raise AdapterError(f"{name} in adapter_config.json must hold finite numbers.")

    def _lists(self, option: str, module: str) -> bool:
        names = self.get(option, [])
        if isinstance(names, str):
            return self._matches(option, names, module)
        return any(module == name or module.endswith(f".{name}") for name in names)

    def _by_pattern(self, option: str, module: str, default: float) -> float:
        patterns = self.get(option, {}).items()
        return float(
            next((value for key, value in patterns if self._matches(option, rf"(.*\.)?({key})", module)), default)
        )

    def _matches(self, option: str, pattern: str, module: str) -> bool:
        # A counted repeat is unrolled when compiled, which no timeout covers.
        if (
            len(pattern) > _MAX_PATTERN_LENGTH
            or math.prod(map(int, regex.findall(r"\{\s*0*([1-9]\d{0,9})", pattern))) > 1000
        ):
            raise AdapterError(f"A pattern in {option} is too large.")
        started = time.thread_time()
        try:
            if self._pattern_seconds <= 0:
                raise TimeoutError
            return bool(regex.fullmatch(pattern, module, timeout=self._pattern_seconds, concurrent=True))
        except (regex.error, RecursionError) as error:
            raise AdapterError(f"A pattern in {option} is not a regular expression: {error}") from None
        except TimeoutError:
            raise AdapterError(f"The patterns in {option} take too long to match.") from None
        finally:
            self._pattern_seconds -= time.thread_time() - started
