"""What a test needs from the machine."""

import os

import pytest


def require(present, what):
    """Skips the test on a machine that lacks `what`. In CI, which installs everything, that is a failure."""
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")
