"""Runs the cases of a script under ``--check``, and prints what is wrong with their findings.

A case is a function whose docstring is a pattern for its one finding, or that has none and must
give none. Comments mark the lines at which the tensor is made and the fault is caught.
"""

import inspect
import re

from aliquot import _core

_CASES = []


def case(function):
    _CASES.append(function)
    return function


def _patterns(function):
    yield " ".join(function.__doc__.split())
    lines, first = inspect.getsourcelines(function)
    for number, line in enumerate(lines, first):
        marks = line.partition("  # ")[2]
        if "Made" in marks:
            yield rf"(made|allocated) at \S+:{number}\b"
        if "Caught" in marks:
            yield rf"caught .*at \S+:{number}$"


def run_all():
    for function in _CASES:
        function()
        findings = _core.take_findings()
        if function.__doc__ is None:
            right = not findings
        else:
            right = len(findings) == 1 and all(
                re.search(p, findings[0]) for p in _patterns(function)
            )
        if not right:
            print(function.__name__, *findings, sep="\n  ")
    print(len(_CASES), "cases")
