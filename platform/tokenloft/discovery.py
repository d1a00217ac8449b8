"""Each app lists its own routes, and the platform finds those lists here."""

from importlib import import_module
from types import ModuleType

from django.apps import apps
from django.utils.module_loading import module_has_submodule


def app_modules(name: str) -> list[ModuleType]:
    """The module of this name from each of our installed apps that has one."""
    ours = [app for app in apps.get_app_configs() if app.name.startswith("tokenloft_apps.")]
    return [import_module(f"{app.name}.{name}") for app in ours if module_has_submodule(app.module, name)]
