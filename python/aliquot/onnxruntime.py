"""ONNX Runtime's `InferenceSession`, which runs on aliquot wherever it can."""

from __future__ import annotations

import onnxruntime

from aliquot._sessions import hook

hook.watch_options()


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Takes the same arguments, and has the same methods and exceptions.

    What aliquot cannot do goes to ONNX Runtime, at once or in mid-run, and `fallback_reason` then
    says why. Import this module before you make the `SessionOptions`.
    """

    _create_inference_session = hook.create_session
    fallback_reason = hook.fallback_reason


__all__ = ["InferenceSession"]
