"""A pytest plugin that gives each build its share of the tests, so that none is run twice."""

import pytest

_LOAD_TORCH = {"test_examples.py"}  # AddressSanitizer makes its import several times slower.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--build", choices=["release", "sanitized"], help="run only its tests")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if config.getoption("build") in _builds_for(item)]


def _builds_for(item: pytest.Item) -> set[str]:
    if item.get_closest_marker("plain") or item.path.name in _LOAD_TORCH:
        return {"release"}
    if item.get_closest_marker("skipif"):  # It may be the sanitizers that it skips.
        return {"release", "sanitized"}
    return {"sanitized"}
