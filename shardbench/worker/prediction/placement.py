"""Make CPU tensors claim to be on a GPU. Each storage carries its place, and Python's view of devices follows that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardbench.worker.prediction.fake_tensors import CPU, HollowTracker
from shardbench.worker.probe.ledger import FIRST_DEVICE, HOST

_Device, _unpatched = torch.device, torch._C.DisableTorchFunction
_DEVICES = [CPU, *(_Device("cuda", index) for index in range(64))]


def _place(device: Any) -> int | None:
    """None for meta, which needs no pretence."""
    if isinstance(device, int):
        return FIRST_DEVICE + device
    device = _Device(device)
    return None if device.type == "meta" else HOST if device.type == "cpu" else FIRST_DEVICE + (device.index or 0)


def _parse_module_to(*args: Any, **kwargs: Any) -> Any:
    """torch would ask the driver what kind of device a bare number means."""
    named = (_DEVICES[FIRST_DEVICE + arg] if type(arg) is int else arg for arg in args)
    return torch._C._nn._parse_to(*named, **kwargs)


class Placement(TorchFunctionMode):
    def __init__(self, tracker: HollowTracker, routes: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._tracker = tracker
        self._routes: dict[Any, Callable[..., Any]] = routes | {
            Tensor.device.__get__: self._device,
            Tensor.is_cuda.__get__: lambda tensor: self._place_of(tensor) != HOST,
            Tensor.is_cpu.__get__: lambda tensor: self._device(tensor) == CPU,
            Tensor.get_device: lambda tensor: self._place_of(tensor) - FIRST_DEVICE,
            Tensor.to: self._to,
            Tensor.cuda: lambda tensor, device=None, *_, **__: self._move(tensor, _place(device or 0)),
            Tensor.cpu: lambda tensor, **_: self._move(tensor, HOST),
            Tensor.pin_memory: self._pin,
            Tensor.is_pinned: lambda tensor, *_, **__: self._is_pinned(tensor),
            Tensor.new_tensor: self._new_tensor,
            Tensor.tolist: self._tolist,
            Tensor.backward: self._backward,
            torch.as_tensor: self._as_tensor,
            torch._C._nn._parse_to: _parse_module_to,
            torch.device: lambda *args, **named: (
                _DEVICES[FIRST_DEVICE + args[0]] if args and isinstance(args[0], int) else _Device(*args, **named)
            ),
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker = self._tracker
        outer, tracker.call_arguments = tracker.call_arguments, args
        try:
            if route := self._routes.get(function):
                return route(*args, **kwargs or {})
            return self._call(function, args, kwargs) if kwargs else function(*args)
        finally:
            tracker.call_arguments = outer

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("pin_memory"):
            return self._mark_pinned(self._call(function, args, kwargs | {"pin_memory": False}))
        if kwargs.get("device") is None or (place := _place(kwargs["device"])) is None:
            return function(*args, **kwargs)
        return self._at(place, function, *args, **kwargs | {"device": CPU})

    def _at(self, place: int | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._tracker.target = self._tracker.target, place
        try:
            return function(*args, **kwargs)
        finally:
            self._tracker.target = outer

    def _place_of(self, tensor: Tensor) -> int:
        with _unpatched():
            return self._tracker.place_of(tensor)

    def _device(self, tensor: Tensor) -> torch.device:
        with _unpatched():
            return tensor.device if tensor.is_meta else _DEVICES[self._tracker.place_of(tensor)]

    def _move(self, tensor: Tensor, place: int | None, dtype: Any = None, copy: bool = False, **options: Any) -> Tensor:
        origin = self._place_of(tensor)
        moved = self._at(place, Tensor.to, tensor, CPU, dtype or tensor.dtype, copy=copy or origin != place, **options)
        if origin != place and moved.grad_fn:
            # Autograd sees a copy within the CPU, so the gradient has to be sent back here.
            moved.grad_fn.register_hook(lambda gradients, _: self._send_back(gradients[0], origin))
        return moved

    def _send_back(self, gradient: Tensor, place: int) -> tuple[Tensor]:
        with _unpatched():
            return (self._move(gradient, place),)

    def _to(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device, dtype = kwargs.get("device"), kwargs.get("dtype")
        if args and isinstance(args[0], Tensor):
            device, dtype = self._device(args[0]), args[0].dtype
        elif args and not isinstance(args[0], torch.dtype):
            device, dtype = args[0], args[1] if len(args) > 1 else dtype
        if device is None or (place := _place(device)) is None:
            return tensor.to(*args, **kwargs)
        return self._move(
            tensor, place, dtype, **{key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        )

    def _as_tensor(self, data: Any, dtype: Any = None, device: Any = None) -> Tensor:
        if isinstance(data, Tensor):
            return self._to(data, device=device, dtype=dtype)
        return self._call(torch.tensor, (data,), {"dtype": dtype, "device": device})

    def _new_tensor(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._call(Tensor.new_tensor, (tensor, *args), {"device": self._device(tensor)} | kwargs)

    def _is_pinned(self, tensor: Tensor) -> bool:
        with _unpatched():
            return bool((block := self._tracker.ledger.find(tensor)) and block.pinned)

    def _mark_pinned(self, tensor: Tensor) -> Tensor:
        with _unpatched():
            if block := self._tracker.ledger.find(tensor):
                self._tracker.ledger.pin(block)
        return tensor

    def _pin(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        if self._place_of(tensor) != HOST:
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        return tensor if self._is_pinned(tensor) else self._mark_pinned(tensor.clone())

    def _tolist(self, tensor: Tensor) -> Any:
        with _unpatched():
            self._tracker.note_read([tensor])
        return tensor.tolist()

    def _backward(
        self, loss: Tensor, gradient: Tensor | None = None, retain_graph: bool | None = None, **_: Any
    ) -> None:
        """A mode is off inside the calls that it handles, but the backends' hooks need this one."""
        seed = torch.ones_like(loss) if gradient is None else gradient
        with self:
            torch.autograd.graph._engine_run_backward(
                (loss,), (seed,), bool(retain_graph), False, (), allow_unreachable=True, accumulate_grad=True
            )
