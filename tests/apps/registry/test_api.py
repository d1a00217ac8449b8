import pytest

from tokenloft_apps.registry import services
from tokenloft_apps.registry.prices import Prices
from tokenloft_apps.tenants.models import AuditEvent


@pytest.fixture(autouse=True)
def served(project, monkeypatch):
    monkeypatch.setattr(services, "_statuses", {})
    services.declare_flag_model(["org/model:1", "alias"], "a/source")


def test_prices_are_exact_audited_and_outlive_the_run(manage, monkeypatch):
    reply = manage("POST", "models/alias", {"prices": {"input": 0.1, "output": "2.000001"}}).json()
    assert (reply["name"], reply["status"]) == ("org/model:1", "ready")
    assert reply["prices"] == {"input": 0.1, "cached_input": 0.1, "output": 2.000001}
    assert AuditEvent.objects.latest("id").type == "model.updated"

    monkeypatch.setattr(services, "_statuses", {})
    assert [model["status"] for model in manage("GET", "models").json()["data"]] == ["disabled"]
    services.declare_flag_model(["org/model:1"], "another/source", "loading")
    assert manage("GET", "models/org/model:1").json()["status"] == "loading"
    assert services.prices_of("org/model:1") == Prices(100_000, 100_000, 2_000_001)

    manage("POST", "models", {"name": "org/model:1", "prices": {"cached_input": 1}})
    assert services.prices_of("org/model:1") == Prices(0, 1_000_000, 0)


def test_a_name_means_the_model_that_is_served_now():
    services.declare_flag_model(["alias"], "an/earlier/run", "disabled")
    assert services.find_model("alias").name == "org/model:1"


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"name": "new", "source": "gpt2"}, 400, "source"),
        ({"name": "unknown", "prices": {}}, 404, "name"),
        ({"name": "alias", "prices": {"ouptut": 1}}, 400, "prices"),
        *(({"name": "alias", "prices": {"input": bad}}, 400, "prices.input") for bad in (-1, 1e-7, 1e40, "NaN", [])),
    ],
)
def test_refusals(manage, body, status, param):
    reply = manage("POST", "models", body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
