"""A model's inputs, outputs and metadata, as ONNX Runtime gives them.

Where the file leaves something open, ONNX Runtime is asked what it infers, without the weights.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from aliquot._model import Input, Model, Output

_ONNX_TYPES = {"float32": "float", "float64": "double"}
_HEADER_FIELDS = (
    "description",
    "domain",
    "graph_description",
    "graph_name",
    "producer_name",
    "version",
)

# Gives a native session that describes the model. It need not be able to run.
Outline = Callable[[], Any]


class NodeArg:
    def __init__(self, declared: Input | Output, inferred: Callable[[], Any] | None = None) -> None:
        self.name = declared.name
        self._declared = declared
        self._inferred = inferred

    @functools.cached_property
    def type(self) -> str:
        dtype = self._declared.dtype
        if dtype is None and self._inferred:
            return str(self._inferred().type)
        return f"tensor({_ONNX_TYPES.get(str(dtype), dtype)})"

    @property
    def shape(self) -> list[int | str | None]:
        if self._inferred:
            with contextlib.suppress(OSError):  # The file was written over.
                return list(self._inferred().shape)
        return list(self._declared.shape or ())

    def __str__(self) -> str:
        return f"NodeArg(name='{self.name}', type='{self.type}', shape={self.shape})"


def describe_outputs(model: Model, outline: Outline) -> list[NodeArg]:
    free = {dim for each in model.inputs for dim in each.shape or () if isinstance(dim, str)}

    @functools.cache
    def inferred() -> list[SimpleNamespace]:  # Copies, so that the outline is let go.
        session = outline()
        return [SimpleNamespace(type=arg.type, shape=arg.shape) for arg in session.outputs_meta]

    def describe(index: int, output: Output) -> NodeArg:
        dims = (None,) if output.shape is None or output.dtype is None else output.shape
        if all(isinstance(dim, int) or dim in free for dim in dims):
            return NodeArg(output)
        return NodeArg(output, lambda: inferred()[index])

    return [describe(index, output) for index, output in enumerate(model.outputs)]


class ModelMetadata:
    def __init__(self, model: Model, outline: Outline) -> None:
        self.custom_metadata_map = dict(model.metadata)
        self._outline = outline

    def __getattr__(self, name: str) -> Any:
        if name not in _HEADER_FIELDS:
            raise AttributeError(name)
        session = self._outline()
        vars(self).update({each: getattr(session.model_meta, each) for each in _HEADER_FIELDS})
        return vars(self)[name]
