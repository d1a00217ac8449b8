"""The flags of `tokenloft serve`. Each can also be set as TOKENLOFT_<FLAG>; the command line wins."""

import argparse
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenloft_apps.registry.runtime import Options
from tokenloft_engine import EngineConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Flag:
    name: str
    kind: type  # bool is a switch; list takes one or more values, and may be repeated
    default: Any
    help: str
    alias: str | None = None

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    @property
    def spellings(self) -> list[str]:
        return [self.name, self.alias] if self.alias else [self.name]


def _engine(name: str, kind: type, help_text: str) -> Flag:
    return Flag(name, kind, getattr(EngineConfig, name.replace("-", "_")), help_text)


ENGINE_FLAGS = [
    _engine("device", str, "auto, cpu or cuda. auto takes a CUDA card if there is one."),
    _engine("dtype", str, "auto, float32, bfloat16 or float16. With float32, results equal transformers'."),
    _engine("quantization", str, "int8: store the weights in 8 bits, on the CPU back end."),
    _engine("speculative-tokens", int, "The most tokens to guess ahead by prompt lookup; 0 is off."),
    _engine("attention-backend", str, "auto, cpu, reference, triton or flash."),
    _engine("max-model-len", int, "Caps every model's context; a shorter one keeps its own."),
    _engine("max-num-seqs", int, "Sequences that a model runs at once."),
    _engine("max-num-batched-tokens", int, "Tokens that one step computes. By default 256 on a CPU, 2048 on a card."),
    _engine("kv-cache-tokens", int, "Each model's KV cache. By default it is sized from the free memory."),
    _engine("gpu-memory-utilization", float, "The share of the card's memory that all models together may take."),
    _engine("enforce-eager", bool, "Do not record CUDA graphs."),
    _engine("chat-template", str, "For the first model: a file, or Jinja text in which \\n is a newline."),
    _engine("max-loras", int, "Adapters that one step can mix."),
    _engine("max-lora-rank", int, "The highest rank of an adapter."),
    _engine("adapter-cache-bytes", int, "Host memory for each model's adapters, beside those in slots."),
]
FLAGS = [
    Flag("model", list, [], f"A hub id or a folder; repeatable. By default {DEFAULT_MODEL}."),
    Flag("served-model-name", list, [], "One or more names for the first model."),
    Flag("host", str, "127.0.0.1", "The address to listen on."),
    Flag("port", int, 8000, "The port to listen on."),
    Flag("api-key", list, [], "Keys of the project `default`, valid for this run.", alias="api-keys"),
    Flag("admin-key", str, None, "An admin key, valid for this run."),
    Flag("print-credentials", bool, False, "Print the first run's credentials even when there is no terminal."),
    *ENGINE_FLAGS,
    Flag("lora-modules", list, [], "Shared LoRA adapters on the first model for this run, each as name=path."),
    Flag("prompt-adapters", list, [], "The same, for prompt tuning and p-tuning."),
    Flag("response-role", str, Options.response_role, "The role of chat replies."),
    Flag("return-tokens-as-token-ids", bool, False, "Write tokens in logprobs as token_id:N."),
    Flag("log-requests", bool, False, "Log each request's id, parameters and the start of its prompt."),
    Flag("max-queued-requests", int, Options.max_queued_requests, "Requests that one project may have open."),
    Flag("allowed-origins", list, ["*"], "For CORS, as are the next three."),
    Flag("allowed-methods", list, ["*"], "Methods that browsers may use."),
    Flag("allowed-headers", list, ["*"], "Headers that browsers may send."),
    Flag("allow-credentials", bool, False, "Let browsers send credentials."),
    Flag("grace-seconds", float, 30.0, "How long open requests may go on after SIGTERM."),
]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="The same as --model.")
    for flag in FLAGS:
        options: dict[str, Any] = {"type": flag.kind}
        if flag.kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif flag.kind is list:
            options = {"action": "extend", "nargs": "+"}
        default = f" Default: {flag.default}." if flag.default and flag.kind is not list else ""
        parser.add_argument(
            *(f"--{name}" for name in flag.spellings), dest=flag.key, help=flag.help + default, **options
        )


def settle_flags(given: Mapping[str, Any], environment: Mapping[str, str]) -> argparse.Namespace:
    """Each flag's value from the command line, else the environment, else its default. Raises ValueError."""
    given = {**given, "model": [*given["models"], *(given["model"] or ())] or None}
    values: dict[str, Any] = {}
    for flag in FLAGS:
        value = given[flag.key]
        value = _from_environment(flag, environment) if value is None else value
        value = flag.default if value is None else value
        values[flag.key] = [item for text in value for item in _items(flag, text)] if flag.kind is list else value
    values["model"] = values["model"] or [DEFAULT_MODEL]
    if values["max_queued_requests"] < 1:
        raise ValueError("--max-queued-requests must be positive.")
    return argparse.Namespace(**values)


def _from_environment(flag: Flag, environment: Mapping[str, str]) -> Any:
    for variable in (f"TOKENLOFT_{name.upper().replace('-', '_')}" for name in flag.spellings):
        text = environment.get(variable, "")
        if not text or (flag.name == "port" and "://" in text):  # Kubernetes sets that for a Service named tokenloft
            continue
        try:
            if flag.kind is bool:
                return (_NO + _YES).index(text.lower()) >= len(_NO)
            if flag.kind is list:
                return [text] if text.startswith("[") else shlex.split(text)
            return flag.kind(text)
        except ValueError:
            raise ValueError(f"{variable} is not a valid value for --{flag.name}.") from None
    return None


def _items(flag: Flag, text: str) -> list[str]:
    """vLLM's users write lists as JSON, and Aphrodite's with commas."""
    if not text.startswith("["):
        return (
            [text] if flag.name in ("model", "lora-modules", "prompt-adapters") else list(filter(None, text.split(",")))
        )
    try:
        return [str(item) for item in json.loads(text)]
    except ValueError:
        raise ValueError(f"--{flag.name} starts like a JSON list, but is not one.") from None
