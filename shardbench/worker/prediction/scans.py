"""Trace transformers' plain torch scans once, and play that tape for every layer that makes the same call.

Without its kernel package, a recurrent layer loops in Python over the chunks or the tokens of a row, which is thousands
of ops for each layer. Such a function reads only its arguments, so equal forms of those give equal ops.

Private torch APIs: the stacks of saved-tensor hooks and of dispatch modes, and whether a backward pass keeps its graph.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardbench.simulation.trace import MAIN_STREAM
from shardbench.worker.patches.imports import when_imported
from shardbench.worker.patches.patch import patch
from shardbench.worker.prediction.fake_storage import empty_tensor
from shardbench.worker.prediction.fake_tensors import FakeTensorTracker
from shardbench.worker.prediction.tapes import Slots, Tape, TapeRecorder, TensorForm, form_of
from shardbench.worker.probe.tracker import untracked

# Each scan, with the package whose kernel would replace it.
SCANS = {
    "torch_chunk_gated_delta_rule": "fla",
    "chunk_kimi_delta_attention": "fla",
    "mamba_selective_scan": "mamba_ssm",
}
# The classes of checkpointing's hooks on saved tensors: for the first forward pass, and for the recomputation.
_DROPS_SAVED = "_checkpoint_hook"
_RECOMPUTES_SAVED = "_recomputation_hook"


class _Call(NamedTuple):
    """All that decides a scan's ops."""

    tensors: tuple[tuple[str, TensorForm], ...]
    options: tuple[tuple[str, Any], ...]
    has_grad: bool
    is_checkpointed: bool
    autocast_dtype: torch.dtype | None


class _Forward(NamedTuple):
    input_slots: list[int | None]
    tape: Tape
    # It lets go of the inputs and the outputs, unless they were saved.
    ending: Tape
    saved_tensors: int
    returns_tuple: bool


class _Backward(NamedTuple):
    gradient_slots: list[int | None]
    tape: Tape


def _token() -> Tensor:
    with untracked():
        return empty_tensor(torch.float32)


def _fill(slots: Slots, numbers: Sequence[int | None], tensors: Sequence[Tensor | None]) -> None:
    with untracked():
        for number, tensor in zip(numbers, tensors, strict=True):
            if number is not None and tensor is not None:
                slots[number] = tensor.untyped_storage()


class _Spread(Function):
    """A node from one token to any tensors. It hands over their gradients, and keeps no hold on them."""

    @staticmethod
    def forward(context: Any, token: Tensor, make: Any, needs_grad: list[bool], take_gradients: Any) -> Any:
        context.set_materialize_grads(False)
        context.take_gradients = take_gradients
        tensors = tuple(make())
        constant = [each for each, needs in zip(tensors, needs_grad, strict=True) if each is not None and not needs]
        context.mark_non_differentiable(*constant)
        return tensors

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        context.take_gradients(gradients)
        return _token(), None, None, None


class _Gather(Function):
    """A node from any tensors to one token. It saves other tokens, and checkpointing treats those as any tensors."""

    @staticmethod
    def forward(context: Any, token: Any, saved: list[Tensor], make_gradients: Any, *_: Tensor | None) -> Tensor:
        context.make_gradients = make_gradients
        context.save_for_backward(*saved)
        return token()

    @staticmethod
    def backward(context: Any, _: Tensor) -> Any:
        return None, None, None, *context.make_gradients(context.saved_tensors[0])


def _autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def _owner_of_saved_tensor_hooks() -> str | None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return None
    return getattr(hooks[0], "__qualname__", "").partition(".")[0]


class Scan:
    def __init__(self, function: Callable[..., Any], tracker: FakeTensorTracker) -> None:
        self._function = function
        self._tracker = tracker
        self._ledger = tracker.ledger
        # With the kernels package installed, transformers wraps the function in a module.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        self._names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        self._forwards: dict[Any, _Forward] = {}
        self._backwards: dict[Any, _Backward] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Models pass on whatever they were given, and the scan only checks that for what it cannot do.
        unread = {name: value for name, value in kwargs.items() if name not in self._names}
        named = dict(zip(self._names, args, strict=False))
        named |= {name: value for name, value in kwargs.items() if name not in unread}
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        options = tuple((name, value) for name, value in named.items() if name not in tensors)
        hooks = _owner_of_saved_tensor_hooks()
        # Other hooks, such as those that offload activations, have to see each tensor.
        if hooks not in (None, _DROPS_SAVED, _RECOMPUTES_SAVED) or not self._can_replay(list(tensors.values())):
            return self._function(*args, **kwargs)
        forms = tuple((name, form_of(tensor, self._ledger)) for name, tensor in tensors.items())
        call = _Call(forms, options, torch.is_grad_enabled(), hooks is not None, _autocast_dtype())
        keeps_saved = hooks != _DROPS_SAVED
        key = (call, keeps_saved, self._ledger.phase)
        if key not in self._forwards:
            with self._ledger.rehearsal():
                self._forwards[key] = self._rehearse_forward(call, keeps_saved, TapeRecorder(self._tracker), unread)[0]
        return self._replay(call, self._forwards[key], list(tensors.values()))

    def _can_replay(self, tensors: list[Tensor]) -> bool:
        # Selective checkpointing is a dispatch mode, which has to see each op.
        if torch._C._len_torch_dispatch_stack() > 1 or self._ledger.recorder.stream != MAIN_STREAM:
            return False
        with untracked():
            for tensor in tensors:
                if type(tensor) not in (Tensor, torch.nn.Parameter) or not self._tracker.is_fake(tensor):
                    return False
                # A backend's hook on a weight's gradient would run in the middle of the scan's backward pass.
                if tensor.is_leaf and tensor.requires_grad:
                    return False
        return True

    def _rehearse_forward(
        self,
        call: _Call,
        keeps_saved: bool,
        recorder: TapeRecorder,
        unread: dict[str, Any],
        make_gradients: Any = None,
        take_gradients: Any = None,
    ) -> tuple[_Forward, Tensor]:
        """Also returns the token from which a backward pass can start."""
        names, forms = zip(*call.tensors, strict=True)
        with untracked():
            start = _token().requires_grad_()
        saved_tensors = 0

        def pack(tensor: Tensor) -> list[Tensor]:
            nonlocal saved_tensors
            saved_tensors += 1
            # With its graph, a saved output would refer to the node that saves it, and never be freed.
            with untracked():
                return [tensor.detach()] if keeps_saved else []

        def unpack(saved: list[Tensor]) -> Tensor:
            # Checkpointing lets go of a tensor as it hands it over, which is a little sooner than autograd does.
            return saved.pop() if call.is_checkpointed else saved[0]

        with (
            torch.set_grad_enabled(call.has_grad),
            torch.autocast("cuda", call.autocast_dtype, enabled=call.autocast_dtype is not None),
            # These hooks also keep the rehearsal from those of checkpointing.
            torch.autograd.graph.saved_tensors_hooks(pack, unpack),
        ):
            stand_ins = functools.partial(map, recorder.stand_in, [form._replace(is_view=False) for form in forms])
            inputs = _Spread.apply(start, stand_ins, [form.requires_grad for form in forms], take_gradients)
            input_slots = recorder.start(inputs)
            result = self._function(**dict(zip(names, inputs, strict=True)), **dict(call.options), **unread)
            returns_tuple = isinstance(result, tuple)
            outputs = result if returns_tuple else (result,)
            tape = recorder.cut(outputs)
            # Tensors that are made inside C++ go where this one is.
            on_device = functools.partial(recorder.stand_in, forms[0]._replace(shape=(), stride=(), is_view=False))
            end = _Gather.apply(on_device, [_token()], make_gradients, *outputs)
        recorder.start()
        del inputs, result, outputs
        return _Forward(input_slots, tape, recorder.cut(), saved_tensors, returns_tuple), end

    def _rehearse_backward(self, call: _Call, forms: tuple[TensorForm | None, ...]) -> _Backward:
        recorder = TapeRecorder(self._tracker)
        gradient_slots: list[int | None] = []
        tapes: list[Tape] = []

        def make_gradients(_: Tensor) -> list[Tensor | None]:
            gradients = [form and recorder.stand_in(form) for form in forms]
            gradient_slots.extend(recorder.start(gradients))
            return gradients

        def take_gradients(gradients: Sequence[Tensor | None]) -> None:
            tapes.append(recorder.cut(gradients))

        with self._ledger.rehearsal():
            self._rehearse_forward(call, True, recorder, {}, make_gradients, take_gradients)[1].backward()
        return _Backward(gradient_slots, tapes[0])

    def _replay(self, call: _Call, forward: _Forward, inputs: list[Tensor]) -> Any:
        slots: Slots = {}
        _fill(slots, forward.input_slots, inputs)
        as_leaves = [result and (result[0], result[1]._replace(is_view=False)) for result in forward.tape.results]
        outputs = forward.tape._replace(results=as_leaves).play(self._tracker, slots)
        forward.ending.play(self._tracker, slots)
        saved = _token()
        with untracked():
            # A recomputed forward pass hands its own token to the first one's node, and these slots go with it.
            saved.untyped_storage().slots = slots
        gradients: list[Tensor | None] = []
        # Checkpointing works on each saved tensor in Python, and a step's time has to include that work.
        all_saved = [saved] * max(forward.saved_tensors, 1)
        replay_backward = functools.partial(self._replay_backward, call, gradients)
        # As inside any op, Placement does not see what the hooks that pack tensors do.
        with torch._C.DisableTorchFunction():
            token = _Gather.apply(_token, all_saved, replay_backward, *inputs)
        needs_grad = [result is not None and result[1].requires_grad for result in forward.tape.results]
        results = _Spread.apply(token, outputs.copy, needs_grad, gradients.extend)
        return results if forward.returns_tuple else results[0]

    def _replay_backward(self, call: _Call, gradients: list[Tensor | None], saved: Tensor) -> list[Tensor | None]:
        forms = tuple(None if gradient is None else form_of(gradient, self._ledger) for gradient in gradients)
        key = (call, forms, _autocast_dtype(), self._ledger.phase)
        if key not in self._backwards:
            self._backwards[key] = self._rehearse_backward(call, forms)
        backward = self._backwards[key]
        with untracked():
            slots = saved.untyped_storage().slots
        if torch._C._autograd._get_current_graph_task_keep_graph():
            slots = slots.copy()
        _fill(slots, backward.gradient_slots, gradients)
        gradients.clear()
        results = backward.tape.play(self._tracker, slots)
        slots.clear()
        return results


def install(tracker: FakeTensorTracker) -> None:
    def replace_scans_of(model: Any) -> None:
        module = sys.modules.get(type(model).__module__)
        if not (module and module.__name__.startswith("transformers.models.")):
            return
        for name, package in SCANS.items():
            function = getattr(module, name, None)
            if function and not isinstance(function, Scan) and importlib.util.find_spec(package) is None:
                patch(module, name, Scan(function, tracker), "tracing its loop for every layer would take minutes")

    def watch_models(modeling: Any) -> None:
        post_init = modeling.PreTrainedModel.post_init

        def replace_scans(model: Any) -> None:
            replace_scans_of(model)
            post_init(model)

        patch(modeling.PreTrainedModel, "post_init", replace_scans, "only a model shows which module has its scans")

    when_imported("transformers.modeling_utils", watch_models)
