import pytest
from django.contrib.auth.models import User
from django.test import Client
from django.utils import timezone

from tokenloft_apps.adapters.models import Adapter, AdapterVersion
from tokenloft_apps.tenants import services, users
from tokenloft_apps.usage.models import Entry


@pytest.fixture
def project(db, actor):
    return services.create_project(actor, name="team")


@pytest.fixture
def log_in(db):
    def log_in(username, **fields):
        client = Client()
        client.user = User.objects.create_user(username, password="a long phrase", is_staff=True, **fields)
        client.force_login(client.user)
        return client

    return log_in


@pytest.fixture
def operator(log_in):
    return log_in("operator", is_superuser=True)


@pytest.fixture
def member(log_in, actor, project):
    client = log_in("member")
    users.set_membership(actor, project, client.user, True)
    return client


def bill(key, **fields):
    usual = {"started_at": timezone.now(), "kind": "completions", "model": "m", "outcome": "completed"}
    return Entry.objects.create(project_id=key.project_id, key_id=key.id, **usual | {"request_id": "req_1"} | fields)


def store_adapter(project, name):
    version = AdapterVersion.objects.create(name=name, number=1, kind="lora", rank=4, virtual_tokens=0, size=9)
    version.adapter = Adapter.objects.create(project=project, name=name, current=version)
    version.save()
    return version.adapter
