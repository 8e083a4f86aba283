import os
import signal

import pytest
from support.paths import ROOT


def pytest_configure():
    # A shell's background jobs ignore SIGINT, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_traces():
    """The folder of traces recorded on real GPUs, which is kept outside the project."""
    traces = ROOT.parent / "shared" / "traces"
    if not traces.is_dir():
        message = f"{traces} is absent"
        if os.environ.get("CI") == "true":
            pytest.fail(message)
        pytest.skip(message)
    return traces
