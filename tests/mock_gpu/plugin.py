"""Two markers. A `gpu` test runs on the card, or else on the mock. A `mock_gpu` test runs on the mock only.

The preload needs a process of its own. One child pytest serves a whole session: it is sent each marked test's
name, and sends back its reports. `arithmetic=False` on either marker gives Triton's real compiler and launcher, and
tensors that hold no values.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import pytest
import torch
from _pytest.runner import runtestprotocol

from tests import mock_gpu

_CONNECTION = "MOCK_GPU_CONNECTION"


def register(config):
    for marker, where in ("gpu", "on the GPU, or else on the mock"), ("mock_gpu", "on the mock GPU only"):
        config.addinivalue_line("markers", f"{marker}(arithmetic=True): runs {where}")
    config.pluginmanager.register(OnTheMock() if mock_gpu.ACTIVE else SendToTheMock())


def _marker(item):
    return item.get_closest_marker("mock_gpu") or item.get_closest_marker("gpu")


def _needs_the_mock(item):
    marker = _marker(item)
    return marker is not None and (marker.name == "mock_gpu" or not torch.cuda.is_available())


class SendToTheMock:
    def __init__(self):
        self.child = None

    def pytest_collection_modifyitems(self, items):
        if reason := mock_gpu.why_unavailable():
            for item in filter(_needs_the_mock, items):
                item.add_marker(pytest.mark.skip(reason=reason))

    def pytest_runtest_protocol(self, item, nextitem):
        if not _needs_the_mock(item) or mock_gpu.why_unavailable():
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._run(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.session._setupstate.teardown_exact(nextitem)  # what earlier tests here had kept for this one
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run(self, item):
        config = item.config
        if self.child is None:
            self._start(item.session)
        try:
            self.connection.send(item.nodeid)
            return [config.hook.pytest_report_from_serializable(config=config, data=x) for x in self.connection.recv()]
        except (EOFError, ConnectionError):
            code = self.child.wait()
            self.child = None
            self.output.seek(0)
            why = f"pytest on the mock GPU ended with code {code}:\n{self.output.read()[-8000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "call")]

    def _start(self, session):
        files = sorted({str(item.path) for item in session.items if _needs_the_mock(item)})
        self.connection, theirs = Pipe()
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lives as long as the child)
        environment = {name: value for name, value in mock_gpu.environment().items() if "PYTEST_" not in name}
        self.child = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "pytest",
                "-m",
                "",
                "-p",
                "no:cacheprovider",
                f"--tb={session.config.option.tbstyle}",
                *files,
            ],
            cwd=session.config.rootpath,
            env=environment | {_CONNECTION: str(theirs.fileno()), "OMP_NUM_THREADS": "1"},
            pass_fds=[theirs.fileno()],
            stdout=self.output,
            stderr=subprocess.STDOUT,
        )
        theirs.close()

    def pytest_sessionfinish(self):
        if self.child:
            self.connection.close()
            self.child.wait()


class OnTheMock:
    """Under the preload every test sees a GPU, marked or not."""

    def pytest_collection_finish(self):
        sys.modules["sitecustomize"].whole_process.close()  # from here on each test chooses

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        with self._scope_of(item):
            return (yield)

    def pytest_runtestloop(self, session):
        if _CONNECTION not in os.environ or session.testsfailed:
            return None
        items = {item.nodeid: item for item in session.items}
        config = session.config
        with Connection(int(os.environ.pop(_CONNECTION))) as connection, contextlib.suppress(EOFError):
            while True:
                item = items[connection.recv()]
                with self._scope_of(item):
                    reports = runtestprotocol(item, log=False)
                connection.send([config.hook.pytest_report_to_serializable(config=config, report=x) for x in reports])
        return True

    def _scope_of(self, item):
        from tests.mock_gpu import arithmetic, driver

        driver.take_complaints()
        marker = _marker(item)
        return (
            arithmetic.computing() if not marker or marker.kwargs.get("arithmetic", True) else contextlib.nullcontext()
        )
