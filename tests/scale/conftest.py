import pytest
from scale.nodes import record


@pytest.fixture(scope="session")
def traces(tmp_path_factory):
    return record(tmp_path_factory.mktemp("job"))
