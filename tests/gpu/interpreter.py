"""Sets Triton's interpreter up for the tests of kernels. No other test needs Triton."""

import dataclasses

import numpy as np
import pytest


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Triton's interpreter patches its language again at every nested call. Once a launch for each module is enough."""
    from triton.runtime import interpreter

    from tests.gpu.emulation import tensor_core_product

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    dot = interpreter.InterpreterBuilder.create_dot

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            scope = patch(function)
            # Triton 3.6's own fails on current numpy, for a loop with a bound that is known only at run time.
            interpreter.tl.tensor.__index__ = lambda value: int(value.handle.data.item())
            return scope

    def truncating_dot(builder, a, b, total, *options):
        """The interpreter's own product rounds to nearest, which hides the drift of long sums."""
        if a.data.dtype != np.float16:
            return dot(builder, a, b, total, *options)
        return interpreter.TensorHandle(tensor_core_product(a.data, b.data, total.data), total.dtype.scalar)

    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(interpreter.InterpreterBuilder, "create_dot", truncating_dot)
        changes.setattr(interpreter, "_patch_lang", patch_once)
        changes.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: patched.clear() or launch(*a, **k))
        # Outside debug mode it computes its overflow checks and then drops them, which takes 40% of its time.
        builder = interpreter.interpreter_builder
        changes.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield
