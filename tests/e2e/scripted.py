"""A tiny model that says what a test tells it to. The server loads it as a plugin."""

import json
import os
from pathlib import Path

from tokenloft_engine.models.llama import LlamaForCausalLM


class ScriptedLlama(LlamaForCausalLM):
    """Each step favours the next token in the script's file, so run one request at a time, with no speculation."""

    def compute_logits(self, hidden, batch):
        logits, script = super().compute_logits(hidden, batch), Path(os.environ["SCRIPT_FILE"])
        if len(logits) and (tokens := json.loads(script.read_text())):
            logits[:, tokens[0]] += 1000
            script.write_text(json.dumps(tokens[1:]))
        return logits


class Script:
    def __init__(self, folder, tokenizer):
        self._file, self._tokenizer = folder / "script.json", tokenizer
        (package := folder / "scripted-1.dist-info").mkdir(exist_ok=True)
        (package / "METADATA").write_text("Name: scripted\nVersion: 1\n")
        (package / "entry_points.txt").write_text(f"[tokenloft.models]\nLlamaForCausalLM = {__name__}:ScriptedLlama\n")
        paths = [folder, Path(__file__).parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SCRIPT_FILE": str(self._file)}
        self.say()

    def say(self, *replies):
        """The model's next replies. After them it is a random model again."""
        text = "".join(reply + self._tokenizer.eos_token for reply in replies)
        self._file.write_text(json.dumps(self._tokenizer.encode(text, add_special_tokens=False)))


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
