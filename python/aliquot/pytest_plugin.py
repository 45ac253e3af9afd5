"""Fails the test in which a check finds a fault: ``pytest --aliquot-check``."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

import aliquot
from aliquot import _core, _job


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--aliquot-check",
        action="store_true",
        help="fail each test that misuses the memory of a NumPy array or a PyTorch tensor",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, so that the arrays that a conftest.py makes are checked too."""
    _start(early_config, early_config.known_args_namespace.aliquot_check)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.getoption("aliquot_check"))
    config.pluginmanager.register(_Blame())


def _start(config: pytest.Config, wanted: bool) -> None:
    if not wanted or _core.is_checking():
        return
    try:
        aliquot.install(check=True)
    except RuntimeError as error:
        raise pytest.UsageError(f"--aliquot-check: {error}, and without its checks") from None
    config.add_cleanup(_stop)


def _stop() -> None:
    # The faults of workers, for which tests have failed already.
    with contextlib.suppress(aliquot.CheckError):
        aliquot.uninstall()


class _Blame:
    """Charges each finding to the phase of the test in which it was made."""

    def __init__(self) -> None:
        self._in_workers = _job.tally().faults
        self._outside_tests: list[str] = []
        self._was_checking = False

    def _take(self, config: pytest.Config) -> list[str]:
        # What a test finds under an installation of its own is raised by `uninstall`.
        if not (self._was_checking and _core.is_checking()):
            return []
        findings = list(_core.take_findings())
        # Under xdist the tally also has the faults of tests in other processes.
        if not hasattr(config, "workerinput") and not config.pluginmanager.has_plugin("dsession"):
            before, self._in_workers = self._in_workers, _job.tally().faults
            if (count := self._in_workers - before) > 0:
                findings.append(f"{count} found in a worker process, and shown on standard error")
        return findings

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._was_checking = _core.is_checking()
        self._outside_tests += self._take(session.config)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        if call.when == "teardown" and self._was_checking:
            _core.empty_quarantine()  # Or every later test would pay for looking at it.
        text = "\n".join(f"aliquot: {finding}" for finding in self._take(item.config))
        failure = None
        if text and (call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception)):
            try:
                pytest.fail(text, pytrace=False)
            except pytest.fail.Exception:
                failure = call.excinfo = pytest.ExceptionInfo.from_current()
        report = (yield).get_result()
        if text and call.excinfo is not failure:
            report.sections.append(("aliquot", text))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._outside_tests += self._take(session.config)
        if self._outside_tests and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._outside_tests:
            terminalreporter.section("aliquot: outside any test", red=True)
            for finding in self._outside_tests:
                terminalreporter.line(finding)
