import pytest
from django.apps import apps

from tokenloft_apps.registry.runtime import Runtime


@pytest.fixture(autouse=True)
def runtime(monkeypatch):
    """A runtime of the test's own, which the views find as they do the server's."""
    monkeypatch.setattr(apps.get_app_config("registry"), "runtime", fresh := Runtime())
    return fresh
