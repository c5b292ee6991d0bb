import pytest
from harness import Project


@pytest.fixture
def project(tmp_path):
    """An empty folder to put an app in. Servers started from it end with the test."""
    with Project(tmp_path) as folder:
        yield folder
