"""Read from the live model and optimizer what is really in force, during the first steps only."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardbench.worker.probe.ledger import Ledger, local
from shardbench.worker.probe.tracker import tensors_in, untracked
from shardbench.worker.workload.workload import Workload

_SAMPLE_SIZE = 256
# An fp32 sum over more elements than this loses digits on CPU.
_NORM_CHUNK = 1 << 20


def dtype_name(dtypes: set[torch.dtype]) -> str | None:
    return "+".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)) or None


def _state(optimizer: Optimizer, weights: list[Tensor]) -> list[Tensor]:
    return tensors_in([list(optimizer.state.get(weight, {}).values()) for weight in weights])


def _sample(weight: Tensor) -> Tensor:
    flat = local(weight).reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLE_SIZE)].to("cpu", copy=True)


def _square_sum(gradient: Tensor) -> float:
    chunks = local(gradient).reshape(-1).split(_NORM_CHUNK)
    return sum(torch.linalg.vector_norm(chunk, dtype=torch.float32).item() ** 2 for chunk in chunks)


class Readback:
    """Hooks that every backend passes through: the model's modules, and the torch optimizer at the bottom."""

    def __init__(self, workload: Workload, ledger: Ledger, has_values: bool) -> None:
        self.phase = "build"
        self._ledger, self._has_values = ledger, has_values
        self._dtypes: dict[str, set[torch.dtype]] = {
            name: set() for name in ("compute", "master", "gradient", "optimizer_state")
        }
        self._facts: dict[str, Any] = {}
        self._calls: Counter[str] = Counter()
        self._elements, self._square_sum = 0, 0.0
        self._samples: list[Tensor] = []
        self._weights_changed: bool | None = None
        self._handles = [workload.model.register_forward_pre_hook(self._on_model)]
        if layer := workload.first_matmul_layer():
            self._handles.append(layer.register_forward_hook(self._on_layer))
        self.watch_optimizer()

    def watch_optimizer(self) -> None:
        self._handles.append(register_optimizer_step_pre_hook(self._before_update))
        self._handles.append(register_optimizer_step_post_hook(self._after_update))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def begin_step(self) -> None:
        self._calls.clear()
        self._elements, self._square_sum = 0, 0.0

    def _on_model(self, *_: Any) -> None:
        self._calls["model"] += 1

    def _on_layer(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self._calls[self.phase] += 1
        self._dtypes["compute"].update(tensor.dtype for tensor in tensors_in(output)[:1])

    def _stepped(self, optimizer: Optimizer) -> list[Tensor]:
        # fairscale's OSS steps an inner optimizer, which is seen by itself.
        if self.phase == "shard" or hasattr(optimizer, "optim"):
            return []
        return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]

    def _before_update(self, optimizer: Optimizer, args: Any, options: dict[str, Any]) -> None:
        if not (weights := self._stepped(optimizer)):
            return
        group = optimizer.param_groups[0]
        own_kernel = (
            "deepspeed"
            if type(optimizer).__module__.startswith("deepspeed")
            else "loop"
            if group.get("foreach") is False
            else "default"
        )
        self._facts = {
            "optimizer": type(optimizer).__name__,
            "optimizer_kernel": next((name for name in ("fused", "foreach") if group.get(name)), own_kernel),
            "optimizer_device": local(weights[0]).device.type,
            "learning_rate": group["lr"],
            "optimizer_maths_changed": isinstance(optimizer, torch.optim.Adafactor)
            and all(weight.dim() < 2 for weight in weights),
            "weight_decay": group.get("weight_decay"),
        }
        self._dtypes["master"].update(weight.dtype for weight in weights)
        self._dtypes["gradient"].update(weight.grad.dtype for weight in weights)
        self._elements += sum(local(weight).numel() for weight in weights)
        self._ledger.label("parameters", weights)
        self._ledger.label("gradients", [weight.grad for weight in weights if not self._is_temporary(weight.grad)])
        if self._has_values:
            with untracked():
                scale = options.get("grad_scale") or 1.0  # DeepSpeed's CPU Adam unscales as it reads
                self._square_sum += scale**2 * sum(_square_sum(weight.grad) for weight in weights)
                self._samples = [_sample(weight) for weight in weights]

    def _is_temporary(self, gradient: Tensor) -> bool:
        """DeepSpeed hands its optimizer an fp32 copy, made for the update."""
        block = self._ledger.find(gradient)
        return block is not None and block.role == "temporaries"

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if not (weights := self._stepped(optimizer)):
            return
        state = _state(optimizer, weights)
        self._ledger.label("optimizer", state)
        self._dtypes["optimizer_state"].update(tensor.dtype for tensor in state if tensor.dim())
        # A schedule may start at a rate of zero, and then nothing can be said.
        if self._has_values and optimizer.param_groups[0]["lr"] and not self._weights_changed:
            with untracked():
                self._weights_changed = not all(map(torch.equal, self._samples, map(_sample, weights)))

    def update(self) -> dict[str, Any]:
        """The current step's update, as this rank's optimizer saw it."""
        return {"elements": self._elements, "gradient_square_sum": self._square_sum if self._has_values else None}

    @property
    def weights_changed(self) -> bool | None:
        return self._weights_changed

    def effective(self) -> dict[str, Any]:
        return (
            self._facts
            | {f"{name}_dtype": dtype_name(dtypes) for name, dtypes in self._dtypes.items()}
            | {
                "micro_batches": self._calls["model"],
                "recomputation": self._calls["backward"] > 0 if self._calls["forward"] else None,
            }
        )
