"""One call of a PyTorch operator, with the tensors that it reads and those that it writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
# These wrap a number in a tensor on the device, which PyTorch cannot hand to a kernel in Python.
_WRAP_ON_DEVICE = {"pow": "self", "isin": "element", "bucketize": "self", "searchsorted": "self"}
_Key = torch._C.DispatchKey
_COMPOSITES = (_Key.CompositeExplicitAutogradNonFunctional, _Key.CompositeExplicitAutograd)


def tensors_in(items: Any) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += [one for one in item if isinstance(one, torch.Tensor)]
    return found


def _as_tensor(number: Any, operands: tuple[Any, ...]) -> Any:
    other = next((one for one in reversed(operands) if isinstance(one, torch.Tensor)), number)
    exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
    return exact.to(torch.result_type(other, number))


class Operator:
    def __init__(self, overload: Any) -> None:
        name, parameters = overload.overloadpacket.__name__, overload._schema.arguments
        self.overload, self.name = overload, name.rstrip("_")
        self.names = [parameter.name for parameter in parameters]
        changed = [one for one in parameters if one.alias_info is not None and one.alias_info.is_write]
        self.changed = [one.name for one in changed]
        self.overwritten = [
            one.name for one in changed if one.kwarg_only or self.name in ("copy", "fill", "zero")
        ]
        self._takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
        wrapped = _WRAP_ON_DEVICE.get(name)
        self._wraps = [
            i for i, one in enumerate(parameters) if one.name == wrapped and str(one.type) == "number"
        ]
        self._tensor_places = [i for i, one in enumerate(parameters) if str(one.type) == "Tensor"]

    def _numbers_in(self, args: tuple[Any, ...]) -> list[int]:
        """C++ wraps a number in a tensor, which reaches Python as a number. Few operators take that back."""
        return [i for i in self._tensor_places if i < len(args) and isinstance(args[i], _NUMBERS)]

    def without_numbers(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        places = self._numbers_in(args)
        return tuple(_as_tensor(one, args) if i in places else one for i, one in enumerate(args))

    def run(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._wraps and keys.has(_Key.CUDA):
            return self._run_on_tensors(list(args), kwargs)
        if self._numbers_in(args):
            backend = keys.remove(_Key.PythonDispatcher).highestPriorityTypeId()
            if keys.has(_Key.PythonDispatcher) and backend in self.overload.py_kernels:  # While compiling.
                return self.overload.py_kernels[backend](*args, **kwargs)
            for key in (backend, *_COMPOSITES) if self._takes_numbers else ():
                if torch._C._dispatch_has_kernel_for_dispatch_key(self.overload.name(), key):
                    return self.overload._op_dk(key, *args, **kwargs)
            args = self.without_numbers(args)
        return self.overload.redispatch(keys, *args, **kwargs)

    def _run_on_tensors(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        place, other = self._wraps[0], tensors_in(args)[0]
        args[place] = other.new_full((), args[place], dtype=torch.result_type(other, args[place]))
        return self.overload.overloadpacket(*args, **kwargs)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.overload(*(args if self._takes_numbers else self.without_numbers(args)), **kwargs)


class Call:
    def __init__(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        self.operator, self.name, self.result = operator, operator.name, result
        self._args, self._kwargs = args, kwargs
        self.given = {**dict(zip(operator.names, args)), **kwargs}
        self.inputs = tensors_in(
            value for name, value in self.given.items() if name not in operator.overwritten
        )
        self.returned = tensors_in([result])
        self.changed = tensors_in(self.given.get(name) for name in operator.changed)
        self.outputs = self.changed + [
            tensor for tensor in self.returned if not any(tensor is one for one in self.changed)
        ]

    def repeat_on_host(self, operand_for: Callable[[Any], Any]) -> Any:
        kwargs = {name: _replaced(value, operand_for) for name, value in self._kwargs.items()}
        return self.operator(tuple(_replaced(self._args, operand_for)), kwargs)


def _replaced(value: Any, operand_for: Callable[[Any], Any]) -> Any:
    """As a closure it would be a cycle, and keep the call's tensors alive until the next collection."""
    if isinstance(value, (list, tuple)):
        return [_replaced(one, operand_for) for one in value]
    return operand_for(value) if isinstance(value, torch.Tensor) else value
