"""The chat templates of adapters. Building one takes tenths of a second, so each model keeps the recent ones."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tokenloft_apps.adapters.text_settings import TextSettings
from tokenloft_apps.registry.runtime import LoadedModel

if TYPE_CHECKING:
    from tokenloft_engine import Engine
    from tokenloft_engine.text.chat import ChatTemplate

_TEMPLATES_KEPT = 256

_Pairs = tuple[tuple[str, str], ...]
_builders: WeakKeyDictionary["Engine", Callable[[_Pairs, _Pairs], "ChatTemplate"]] = WeakKeyDictionary()


def for_settings(base: LoadedModel, settings: TextSettings) -> "ChatTemplate":
    """Raises ModelError if the template cannot be used."""
    if not (settings.chat_template or settings.special_tokens):
        return base.engine.chat_template
    build = _builders.get(base.engine) or _builders.setdefault(base.engine, _builder(base.engine.chat_template))
    return build(tuple(sorted(settings.chat_template.items())), tuple(sorted(settings.special_tokens.items())))


def _builder(base_template: "ChatTemplate") -> Callable[[_Pairs, _Pairs], "ChatTemplate"]:
    @lru_cache(_TEMPLATES_KEPT)
    def build(sources: _Pairs, special_tokens: _Pairs) -> "ChatTemplate":
        return base_template.for_adapter(dict(sources), dict(special_tokens))

    return build
