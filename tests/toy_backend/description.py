"""A backend that averages gradients by hand. The tests copy this file to shardbench/backends/toy.py."""

from shardbench.backends.base import Backend


class Toy(Backend):
    name = "toy"
    summary = "one all-reduce for each gradient"

    def limit(self, job):
        if job.precision != "fp32":
            return "toy has no mixed precision; try precision=fp32."
        return None


BACKEND = Toy()
