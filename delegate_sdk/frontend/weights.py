"""The tensors that a program's methods hold: constants, and state, which is whatever any method changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import OutputKind

from delegate_sdk.errors import UnsupportedError
from delegate_sdk.frontend.tensors import Refusal, to_array
from delegate_sdk.ir import Array, TensorType, Value

STATE_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class Weights:
    """Two buffers are the same state if they are the same tensor, or have the same name and initial value."""

    def __init__(self, programs: Mapping[str, Any]) -> None:
        self._tensors = {method: {**program.state_dict, **program.constants} for method, program in programs.items()}
        self._constants: dict[Any, Array] = {}
        self._live: dict[Any, tuple[str, Array]] = {}  # state's own memory, by its place
        self.state: dict[str, Array] = {}  # initial values
        for method, program in programs.items():
            written = set()
            for target in (spec.target for spec in program.graph_signature.output_specs if spec.kind in STATE_WRITES):
                try:
                    name = self.state_name(method, target) or target
                    if name in written:
                        raise Refusal(f"it is also changed under the name {name}; use one name for it")
                    written.add(name)
                    array = to_array(self._tensors[method][target])
                except Refusal as error:
                    raise UnsupportedError(f"the state {target} of {method} cannot be lowered: {error}") from None
                self._live[_place(array)] = name, array
                self.state.setdefault(name, array.copy())

    def state_name(self, method: str, target: str) -> str | None:
        """The state that this buffer or parameter is, if any."""
        tensor = self._tensors[method][target]
        if not self.state or not isinstance(tensor, torch.Tensor):
            return None
        array = to_array(tensor)
        if array.size and _place(array) in self._live:
            return self._live[_place(array)][0]
        for name, other in self._live.values():
            if np.shares_memory(array, other):
                raise Refusal(f"it is a view of the state {name}; keep one buffer, and take the view in forward")
        initial = self.state.get(target)
        if initial is None:
            return None
        if (initial.dtype, initial.shape, initial.tobytes()) != (array.dtype, array.shape, array.tobytes()):
            raise Refusal(
                "another method has state of this name with another type or value; "
                "export the methods from one module without running it in between, or rename one buffer"
            )
        return target

    def constant(self, method: str, target: str) -> Value:
        """Tied weights, and those of several methods, get one storage."""
        array = to_array(self._tensors[method][target])
        array.flags.writeable = False
        return Value(target, TensorType(array.dtype, array.shape), self._constants.setdefault(_place(array), array))


def _place(array: Array) -> Any:
    return array.__array_interface__["data"][0], array.dtype, array.shape, array.strides
