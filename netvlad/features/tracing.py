"""Where a network can be cut, found by watching one forward pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

State = tuple[Tensor, int]  # a feature map, and the count of in-place changes to it


@dataclass
class Call:
    """One call of a module. `input` and `output` are None unless they are one feature map and nothing else."""

    path: str
    input: State | None
    output: State | None = None
    inner: list["Call"] = field(default_factory=list)


def trace(network: nn.Module, run: Callable[[Tensor], Any], images: Tensor) -> tuple[Call, Any]:
    """The tree of the module calls that `run(images)` makes in `network`, and its result."""
    root = Call("", _state(images))
    stack = [root]

    def enter(path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(path, _state(args[0]) if len(args) == 1 and not kwargs else None)
        stack[-1].inner.append(call)
        stack.append(call)

    def leave(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        stack.pop().output = _state(output)

    with ExitStack() as hooks:
        for path, module in network.named_modules():
            if path:
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        result = run(images)
    root.output = _state(result)
    return root, result


def leading_chain(call: Call) -> list[Call]:
    """The first calls inside `call`, for as long as each takes the last one's output, split as finely as they go."""
    chain = []
    for inner in _leading(call):
        chain += split(inner)
    return chain


def split(call: Call) -> list[Call]:
    """The calls that, one after another, do all that `call` does. A residual block stays whole."""
    chain = _leading(call)
    if chain and _same(chain[-1].output, call.output):
        return leading_chain(call)
    return [call]


def shares_weights(network: nn.Module, calls: Sequence[Call]) -> bool:
    """Whether two of the calls use one weight, which could not be frozen in one stage and trained in the other."""
    weights = [id(weight) for call in calls for weight in network.get_submodule(call.path).parameters()]
    return len(set(weights)) < len(weights)


def _leading(call: Call) -> list[Call]:
    chain, state = [], call.input
    for inner in call.inner:
        if not (_same(inner.input, state) and inner.output):
            break
        chain.append(inner)
        state = inner.output
    return chain


def _state(value: Any) -> State | None:
    return (value, value._version) if isinstance(value, Tensor) and value.ndim == 4 else None


def _same(first: State | None, second: State | None) -> bool:
    return first is not None and second is not None and first[0] is second[0] and first[1] == second[1]
