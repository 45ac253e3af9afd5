"""Makes ONNX Runtime's Python class hold a `StandIn` where it would hold its native session.

All of that class's own code still runs, so its checks and argument forms are those of its version.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state as native

from aliquot._sessions import options
from aliquot._sessions.stand_in import StandIn

_create_natively = onnxruntime.InferenceSession._create_inference_session


class _NativeModule:
    """What ONNX Runtime's Python code sees as its native module."""

    InferenceSession = StandIn
    get_default_session_options = onnxruntime.SessionOptions

    @staticmethod
    def SessionIOBinding(session: Any) -> Any:
        is_ours = isinstance(session, StandIn)
        return session.new_binding() if is_ours else native.SessionIOBinding(session)

    def __getattr__(self, name: str) -> Any:
        return getattr(native, name)


def _with_stand_ins(function: FunctionType) -> FunctionType:
    names = {**function.__globals__, "C": _NativeModule()}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


create_session = _with_stand_ins(_create_natively)


def _fallback_reason(session: Any) -> str | None:
    """Why ONNX Runtime runs this session, or None while aliquot does."""
    if isinstance(session._sess, StandIn):
        return session._sess.reason
    return "it was made before aliquot was installed"


fallback_reason = property(_fallback_reason)


@functools.cache
def watch_options() -> None:
    """Lasts as long as the process, as sessions may."""
    options.watch()
    onnxruntime.IOBinding.__init__ = _with_stand_ins(onnxruntime.IOBinding.__init__)


@contextlib.contextmanager
def every_session() -> Iterator[None]:
    """Sessions that are made meanwhile run on aliquot, and go on doing so afterwards."""
    watch_options()
    onnxruntime.InferenceSession._create_inference_session = create_session
    onnxruntime.InferenceSession.fallback_reason = fallback_reason
    yield
    onnxruntime.InferenceSession._create_inference_session = _create_natively
