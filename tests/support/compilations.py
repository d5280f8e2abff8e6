"""Watches what JAX compiles: within a test, and for each test file in pytest's summary.

A program counts when it is lowered, even if the cache on disk then spares the compiler.
"""

import collections
import contextlib

import jax
import pytest

_names, _seconds = [], []

# `with traced_apart(name):` shares no trace with the code outside, for tests that patch a constant.
# Clearing JAX's caches would do that too, and make every later test trace its programs again.
traced_apart = jax.make_user_context(None)


def _listen(event, duration, **details):
    is_lowering = event.endswith("jaxpr_to_mlir_module_duration")
    if is_lowering:
        _names.append(details.get("fun_name"))
    if is_lowering or event.endswith("backend_compile_duration"):
        _seconds.append(duration)


jax.monitoring.register_event_duration_secs_listener(_listen)


@contextlib.contextmanager
def compilations():
    """A list that, after the block, has the name of each program that the block compiled."""
    first, names = len(_names), []
    yield names
    names += _names[first:]


@contextlib.contextmanager
def nothing_compiles():
    """Ends with a program of its own, so that it also fails if compilations go unseen."""

    def control():
        return 0

    with compilations() as names:
        yield
        jax.jit(control)()
    assert names == ["jit(control)"], names


class Summary:
    """A pytest plugin. The counts travel from xdist's workers on each test's last report."""

    def __init__(self):
        self.programs, self.seconds = collections.Counter(), collections.Counter()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call):
        report = yield
        if call.when == "teardown":
            report.compiled = len(_names), sum(_seconds)
            del _names[:], _seconds[:]
        return report

    def pytest_runtest_logreport(self, report):
        programs, seconds = getattr(report, "compiled", (0, 0))
        self.programs[report.fspath] += programs
        self.seconds[report.fspath] += seconds

    def pytest_terminal_summary(self, terminalreporter):
        if not self.programs.total():
            return
        terminalreporter.section("compiled programs")
        rows = [
            (file, self.programs[file], seconds) for file, seconds in self.seconds.most_common()
        ]
        for name, programs, seconds in [
            *rows,
            ("All", self.programs.total(), self.seconds.total()),
        ]:
            if programs:
                terminalreporter.line(f"{programs:6} in {seconds:5.1f} s  {name}")
