import pytest

from faults.jobs import job_starter


@pytest.fixture
def start():
    """Starts a Job, whose processes end with the test."""
    with job_starter() as starter:
        yield starter
