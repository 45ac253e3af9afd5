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
    """What `create_session` sees as ONNX Runtime's native module."""

    InferenceSession = StandIn
    get_default_session_options = onnxruntime.SessionOptions

    def __getattr__(self, name: str) -> Any:
        return getattr(native, name)


create_session = FunctionType(
    _create_natively.__code__,
    {**_create_natively.__globals__, "C": _NativeModule()},
    argdefs=_create_natively.__defaults__,
)


def _fallback_reason(session: Any) -> str | None:
    """Why ONNX Runtime runs this session, or None while aliquot does."""
    if isinstance(session._sess, StandIn):
        return session._sess.reason
    reason: str = vars(session).get("_fallback_reason", "it was made before aliquot was installed")
    return reason


fallback_reason = property(_fallback_reason)


@functools.cache
def watch_options() -> None:
    """Lasts as long as the process, as sessions may."""
    options.watch()
    bind = onnxruntime.IOBinding.__init__

    @functools.wraps(bind)
    def bind_natively(self: object, session: Any) -> None:
        if isinstance(stand_in := session._sess, StandIn):
            session._sess = stand_in.fall_back("the program uses IOBinding")
            session._fallback_reason = stand_in.reason
        bind(self, session)

    onnxruntime.IOBinding.__init__ = bind_natively


@contextlib.contextmanager
def every_session() -> Iterator[None]:
    """Sessions that are made meanwhile run on aliquot, and go on doing so afterwards."""
    watch_options()
    onnxruntime.InferenceSession._create_inference_session = create_session
    onnxruntime.InferenceSession.fallback_reason = fallback_reason
    yield
    onnxruntime.InferenceSession._create_inference_session = _create_natively
