"""A pytest plugin that gives each build its share of the tests, so that none is run twice."""

from pathlib import Path

import pytest

# These put the extension through its paces. The rest need only the core to be sanitized.
_TRY_THE_EXTENSION = {
    *("test_asgi.py", "test_batcher.py", "test_bodies.py", "test_cancellation.py"),
    *("test_queue.py", "test_serve_batch.py", "test_serve_handles.py", "test_streaming.py"),
    *("test_replicas_per_process.py", "test_websockets.py"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    builds = ["release", "core", "sanitized"]
    parser.addoption("--build", choices=builds, help="run only its tests")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Importing a file only to leave out its tests is slowest under the sanitizers."""
    is_another = collection_path.suffix == ".py" and collection_path.name not in _TRY_THE_EXTENSION
    return True if is_another and config.getoption("build") == "sanitized" else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if config.getoption("build") == _build_for(item)]


def _build_for(item: pytest.Item) -> str:
    if item.get_closest_marker("plain"):
        return "release"
    return "sanitized" if item.path.name in _TRY_THE_EXTENSION else "core"
