"""Writes a release's interface.json. Run it once, with that release's four source roots on PYTHONPATH:

python -m tests.releases.record_interface tests/releases/v1/interface.json
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import django

from tests import tiny
from tests.releases import interface


def command_options():
    """Maps each of the project's commands to its flags. A command with subcommands has an entry for each."""
    from django.core.management import get_commands, load_command_class

    def options(name, parser):
        yield name, sorted(option for action in parser._actions for option in action.option_strings)
        for action in parser._actions:
            if isinstance(action.choices, dict):
                for word, subparser in action.choices.items():
                    yield from options(f"{name} {word}", subparser)

    ours = [name for name, app in sorted(get_commands().items()) if app == "tokenloft"]
    parsers = {name: load_command_class("tokenloft", name).create_parser("tokenloft", name) for name in ours}
    return dict(pair for name, parser in parsers.items() for pair in options(name, parser))


def task_names():
    from tokenloft.celery import app

    app.loader.import_default_modules()
    return sorted(name for name in app.tasks if name.startswith("tokenloft"))


def operations():
    """The management API, as "METHOD /path", with the names of the path's parameters left out."""
    from drf_spectacular.generators import SchemaGenerator

    paths = SchemaGenerator().get_schema(public=True)["paths"]
    return sorted(f"{method.upper()} {re.sub('{.*?}', '{}', path)}" for path in paths for method in paths[path])


def main(target):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DJANGO_SETTINGS_MODULE="tokenloft.settings", TOKENLOFT_HOME=folder)
        django.setup()
        from tokenloft_engine import Engine, EngineConfig

        engine = Engine.load(tiny.save_model(Path(folder, "m"), "llama"), EngineConfig(kv_cache_tokens=256))
        listed = {
            "names": interface.list_names(),
            "attributes": interface.list_attributes(engine),
            "commands": command_options(),
            "tasks": task_names(),
            "operations": operations(),
        }
    Path(target).write_text(json.dumps(listed, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
