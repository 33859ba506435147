"""Python functions as operators."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from rushlight._core import Registry

Function = TypeVar("Function", bound=Callable[..., Any])

# No registry is changed or freed once a session or a traced value may point to it.
_registries = [Registry()]


def current_registry() -> Registry:
    return _registries[-1]


@overload
def register_op(name: str, function: Function, *, since: int = 1, torch: bool = False) -> Function: ...
@overload
def register_op(name: str, *, since: int = 1, torch: bool = False) -> Callable[[Function], Function]: ...
def register_op(name: str, function: Any = None, *, since: int = 1, torch: bool = False) -> Any:
    """Makes a function the operator "domain:Op" of the sessions made from now on. It is also a decorator.

    The function gets the inputs as NumPy arrays and the attributes by keyword, and returns a value or a tuple.
    With `torch`, it gets tensors, and gradients flow through it.
    """
    if function is None:
        return lambda decorated: register_op(name, decorated, since=since, torch=torch)
    registry = current_registry().copy()
    registry.add(name, since, function, torch)
    _registries.append(registry)
    return function
