from shardbench.backends.base import Backend


class Toy(Backend):
    name = "toy"
    summary = "averages the gradients by hand"
    # Only because it lives outside the package.
    engine_module = "tests.toy_backend.engine"
