from tests.gpu.interpreter import quicker_interpreter  # noqa: F401
