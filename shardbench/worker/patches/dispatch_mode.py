"""The base of our dispatch modes."""

from torch.utils._python_dispatch import TorchDispatchMode


class EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled under our modes, and torch's guard against that would cost more time than they do.
        return False
