"""Adapters: reading what PEFT saved, and keeping it where a step can use it."""
