import re

import pytest
from django.core.management import CommandError, call_command

from tokenloft_apps.tenants import services
from tokenloft_apps.tenants.authentication import digest_of, look_up
from tokenloft_apps.tenants.models import ApiKey, AuditEvent, Project

SCRIPT = "<script>alert(1)</script>"
KEYS, PROJECTS = "/admin/tenants/apikey/", "/admin/tenants/project/"


def events(actor_type):
    return list(AuditEvent.objects.filter(actor_type=actor_type).order_by("id").values_list("type", flat=True))


def test_pages_make_change_and_end_things_through_the_services(admin_client):
    admin_client.post(f"{PROJECTS}add/", {"name": SCRIPT, "weight": 1})
    project = Project.objects.get()
    admin_client.post(f"{PROJECTS}{project.id}/change/", {"name": SCRIPT, "weight": 2})
    shown = admin_client.post(f"{KEYS}add/", {"name": SCRIPT, "project": project.id, "scopes": ["usage"]})
    [value] = re.findall(r"sk-loft-\w{64}", shown.text)
    assert "no-store" in shown.headers["cache-control"]
    key = ApiKey.objects.get()
    admin_client.post(f"{KEYS}{key.id}/change/", {"name": SCRIPT, "scopes": ["usage"], "tokens_per_day": 5})
    caller = look_up(digest_of(value.encode()))
    assert (caller.weight, caller.scopes, caller.key_limits.tokens_per_day) == (2, {"usage"}, 5)

    admin_client.post(KEYS, {"action": "revoke", "_selected_action": key.id})
    admin_client.post(PROJECTS, {"action": "archive", "_selected_action": project.id})
    assert events("session") == [
        "project.created",
        "project.updated",
        "api_key.created",
        "api_key.updated",
        "api_key.deleted",
        "project.archived",
    ]
    urls = [KEYS, f"{KEYS}{key.id}/change/", f"{PROJECTS}{project.id}/change/", "/admin/tenants/auditevent/"]
    for page in [admin_client.get(url).text for url in urls]:
        assert "&lt;script&gt;alert" in page
        assert not any(secret in page for secret in (SCRIPT, value, key.digest))


def test_the_key_page_makes_no_admin_key(admin_client):
    assert "required" in admin_client.post(f"{KEYS}add/", {"name": "k", "scopes": ["usage"]}).text
    assert not ApiKey.objects.exists()


def test_the_command_creates_lists_and_revokes(db, capsys):
    call_command("keys", "create", "--project", "new team", "--name", "a\nb", "--tokens-per-day", "9", "--models", "m")
    value = capsys.readouterr().out.strip()
    caller = look_up(digest_of(value.encode()))
    assert (caller.key_limits.tokens_per_day, caller.may_use("m"), caller.may_use("n")) == (9, True, False)
    call_command("keys", "revoke", value)
    capsys.readouterr()
    call_command("keys", "list", "--project", "new team")
    _, line = capsys.readouterr().out.splitlines()
    assert line.split()[:3] == [caller.key_id, f"{value[:14]}...", "revoked"]
    assert events("command") == ["project.created", "api_key.created", "api_key.deleted"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["create", "--project", "fresh", "--tokens-per-day", "-1"], "tokens_per_day"),
        (["create", "--admin", "--scopes", "usage"], "admin key"),
        (["create", "--expires-in-seconds", "0"], "one second"),
        (["create", "--project", "twin"], "Several projects"),
        (["create", "--project", "proj_typo"], "no project"),
        (["list", "--project", "nobody"], "no project"),
        (["revoke", "key_nothing"], "No key"),
    ],
)
def test_the_command_names_a_mistake_and_leaves_nothing(db, actor, arguments, cause):
    for _ in range(2):
        services.create_project(actor, name="twin")
    with pytest.raises(CommandError, match=cause):
        call_command("keys", *arguments)
    assert (Project.objects.count(), ApiKey.objects.count()) == (2, 0)
