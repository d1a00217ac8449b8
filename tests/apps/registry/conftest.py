import pytest

from tokenloft_apps.inference.runtime import Runtime, runtime
from tokenloft_apps.registry.supervisor import Supervisor, supervisor


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """The runtime and the supervisor as a process starts with them, and as they were again afterwards."""
    for shared, fresh in (runtime, Runtime()), (supervisor, Supervisor()):
        for name, value in vars(fresh).items():
            monkeypatch.setattr(shared, name, value)
