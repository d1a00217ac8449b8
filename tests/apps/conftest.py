import pytest

from tokenloft_apps.tenants import authentication, services
from tokenloft_apps.tenants.audit import Actor


@pytest.fixture
def actor():
    return Actor("command", "command:test")


@pytest.fixture
def project(transactional_db, actor, monkeypatch):
    """In a database that the reader and writer threads see too."""
    monkeypatch.setattr(authentication, "flag_key_ids", {})
    return services.create_project(actor, name="team")


@pytest.fixture
def issue(project, actor):
    return lambda owner=project, **fields: services.create_key(actor, owner, **{"name": "key", **fields})
