import os
import signal

import pytest

import chipfork

# A shell starts a background job with SIGINT ignored, and Python then installs no handler, here or
# in the tests' scripts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionfinish(session):
    """CI must have all that the tests need."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if "CI" in os.environ and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def shared_runtime():
    with chipfork.Runtime(hosts=1, chips=2, preload=["numpy", "pytest"]) as runtime:
        yield runtime


@pytest.fixture
def rt(shared_runtime):
    """A runtime for tests that leave no failure unseen. Its workers may be replacements."""
    yield shared_runtime
    shared_runtime.sync(timeout=60)
