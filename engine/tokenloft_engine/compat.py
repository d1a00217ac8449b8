"""The import paths that this package was released with, and where each module is now."""

from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple


class Moved(NamedTuple):
    module: str
    names: Mapping[str, str] = {}  # the new name of each thing in it that has one


_MOVES = {
    "adapters.slot_table": Moved("scheduling.adapter_slots", {"SlotTable": "AdapterSlots"}),
    "batch": Moved("models.batch", {"Batch": "ForwardBatch"}),
    "blocks": Moved("scheduling.page_pool", {"BlockPool": "PagePool"}),
    "card": Moved("execution.memory"),
    "fairness": Moved("scheduling.fairness"),
    "models.block": Moved("models.decoder_layer", {"Block": "DecoderLayer"}),
    "models.checkpoint": Moved("checkpoints.checkpoint"),
    "models.footprint": Moved("execution.memory"),
    "models.hub": Moved("checkpoints.hub"),
    "models.loading": Moved("loading"),
    "overlap": Moved("execution.overlap"),
    "sampling.params": Moved("sampling_params"),
    "scheduler": Moved("scheduling.scheduler"),
    "sequence": Moved("scheduling.sequence"),
    "stepper": Moved("execution.stepper"),
}


class ReleasedPaths(MetaPathFinder, Loader):
    """Makes each old module importable. Nothing is loaded until a program asks for one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and module in _MOVES else None

    def exec_module(self, module: ModuleType) -> None:
        import_module(f"{__package__}.models.compat")
        moved = _MOVES[module.__name__.partition(".")[2]]
        current = vars(import_module(f"{__package__}.{moved.module}"))
        vars(module).update({name: value for name, value in current.items() if not name.startswith("__")})
        vars(module).update({old: current[new] for old, new in moved.names.items()})
