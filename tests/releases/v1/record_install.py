"""Made home.zip, backup.zip and install.json, with the code of version 1 (commit 28de804):

mkdir ../v1 && git archive 28de804 | tar -x -C ../v1
python -m tests.releases.v1.record_install ../v1
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing
from pathlib import Path

import peft

from tests import tiny
from tests.e2e.server import ADMIN_KEY, accepted, environment, eventually, serve
from tests.releases.v1 import model

HERE = Path(__file__).resolve().parent
PASSWORD = "an old password"
PROMPT = list(range(10, 30))

# The release's own `main`. Its files last 60 years rather than a month, so that the tests can still read them.
PROGRAM = """
import django
django.setup()
from tokenloft_apps.batches import models
models.FILE_LIFE_SECONDS = 60 * 365 * 86400
from tokenloft.cli import main
main()
"""


def save_adapters():
    """Returns what PEFT scores PROMPT with each."""
    configs = {
        "first": peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"),
        "second": peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", task_type="CAUSAL_LM"),
        "soft": peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    }
    scores = {}
    for name, config in configs.items():
        adapted = model.fill(peft.get_peft_model(tiny.reference("model"), config), trainable_only=True).eval()
        adapted.save_pretrained(name)
        scores[name] = tiny.scores_of(adapted, PROMPT)
    return scores


def use(server):
    """Stores one of everything, and returns the keys, the ids and the replies that later versions must still give."""

    def admin(method, path, **body):
        return accepted(server.request(method, f"/v1/organization/{path}", ADMIN_KEY, json=body))

    def upload(name, folder, key):
        files = [("files", (path.name, path.read_bytes())) for path in Path(folder).glob("adapter_*")]
        form = {"name": name, "base_model": "m", "replace": "true"}
        accepted(server.request("POST", "/v1/adapters", key, data=form, files=files))

    started = int(time.time()) - 86400
    admin("POST", "models/m", prices={"input": 2, "output": 3}, aliases=["old-name"])
    project, twin = (admin("POST", "projects", name="Müller & Söhne", weight=2)["id"] for _ in range(2))
    admin("POST", f"projects/{project}", limits={"requests_per_minute": 600})
    admin("POST", f"projects/{project}/service_accounts", name="robot")
    key, revoked, outsider = (
        admin("POST", f"projects/{owner}/api_keys", name=name, limits={"tokens_per_month": 50_000})
        for owner, name in [(project, "kept"), (project, "revoked"), (twin, "outsider")]
    )
    admin("DELETE", f"projects/{project}/api_keys/{revoked['id']}")
    client = server.sdk(key := key["value"])
    for name, folder, owner in ("pet", "first", key), ("pet", "second", key), ("soft", "soft", ADMIN_KEY):
        upload(name, folder, owner)

    server.complete(key, model="pet", prompt=PROMPT, max_tokens=3)
    first = client.responses.create(model="m", input="naïve 🦉", max_output_tokens=16)
    second = client.responses.create(model="m", input="And?", previous_response_id=first.id, max_output_tokens=16)
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body | {"prompt": PROMPT}}
        for name, body in [("é", {"model": "m", "max_tokens": 2}), ("bad", {"model": "m", "max_tokens": "two"})]
    ]
    file = client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed")

    period = f"start_time={started}&end_time={started + 2 * 86400}"
    own = ["files", "batches", "adapters", f"responses/{first.id}", f"responses/{second.id}"]
    own += [f"responses/{second.id}/input_items"]
    managed = ["projects", f"projects/{project}/api_keys", f"projects/{project}/service_accounts", "models/m"]
    managed += [f"usage/completions?{period}&group_by=model", f"costs?{period}", "audit_logs?limit=100"]
    asked = [(f"/v1/{path}", key) for path in own] + [(f"/v1/organization/{path}", ADMIN_KEY) for path in managed]
    scrape = server.request("GET", "/metrics", ADMIN_KEY).text.splitlines()
    return {
        "keys": {"kept": key, "revoked": revoked["value"], "outsider": outsider["value"]},
        "replies": [
            {"path": path, "key": key, "body": accepted(server.request("GET", path, key))} for path, key in asked
        ],
        "files": {each.id: client.files.content(each.id).text for each in client.files.list()},
        "response": second.id,
        "metrics": sorted(line.removeprefix("# TYPE ") for line in scrape if line.startswith("# TYPE tokenloft_")),
    }


def main(release):
    roots = [str(Path(release, root).resolve()) for root in ("platform", "apps", "engine", "kernels")]
    env = {"PYTHONPATH": os.pathsep.join(roots), "DJANGO_SETTINGS_MODULE": "tokenloft.settings"}
    env["DJANGO_SUPERUSER_PASSWORD"] = PASSWORD
    program = [sys.executable, "-c", PROGRAM]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # so that no absolute path is stored
        model.save("model")
        scores, home = save_adapters(), Path("home")
        with serve(home, "model", "--dtype", "float32", "--kv-cache-tokens", 1024, env=env, program=program) as server:
            facts = use(server)
            server.process.terminate()
            server.process.wait()
        user = ["createsuperuser", "--noinput", "--username", "old", "--email", "old@example.com"]
        for command in user, ["backup", "backup.zip"]:
            subprocess.run([*program, *command], env=environment(home, env), check=True)
        with closing(sqlite3.connect(home / "tokenloft.sqlite3")) as database:
            database.execute("VACUUM")  # drops the free pages, which hold deleted rows
        for path in [*home.glob("*.log"), *home.glob("credentials*")]:
            path.unlink()
        shutil.make_archive(str(HERE / "home"), "zip", home)
        shutil.copyfile("backup.zip", HERE / "backup.zip")
    facts |= {"login": {"username": "old", "password": PASSWORD}, "prompt": PROMPT}
    facts["scores"] = {"pet": scores["second"], "soft": scores["soft"]}
    (HERE / "install.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
