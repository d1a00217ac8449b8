"""What a CUDA graph does, on the CPU: it repeats each launch with the arguments that it had when it was recorded.

No Python of the recorded pass runs again, so a pass that depends on a host value which changes gives wrong results.
"""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from tests.gpu import flash_stand_in


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value back"
        call = partial(operator, *args, **kwargs or {})
        if "empty" in operator.__name__:
            return call()
        if operator.is_view:  # `to` and `reshape` say so even when they copy
            out = call()
            if not isinstance(out, torch.Tensor) or out.untyped_storage() is args[0].untyped_storage():
                return out
        return self.launch(call)

    def launch(self, call):
        with _disable_current_modes():
            out = call()
        self.launches.append((call, out))
        return out

    def replay(self):
        for call, out in self.launches:
            again = call()
            if isinstance(out, torch.Tensor):
                out.copy_(again)


def record(run):
    def opaque(function):
        return lambda *args, **kwargs: tape.launch(partial(function, *args, **kwargs))

    tape = Tape()
    with ExitStack() as stack:
        for owner, name in (InterpretedFunction, "run"), (flash_stand_in, "attend"):
            stack.enter_context(mock.patch.object(owner, name, opaque(getattr(owner, name))))
        with tape:
            out = run()

    def replay():
        tape.replay()
        return out

    return replay
