"""A plugin with which several pytests share out the chosen tests. A GPU's machine may lack xdist."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="such as 2/3, for every third test from the second on")


@pytest.hookimpl(trylast=True)  # after -k
def pytest_collection_modifyitems(config, items):
    number, count = map(int, config.getoption("part").split("/"))
    items[:] = items[number - 1 :: count]
