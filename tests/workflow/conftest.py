import pytest
from working_folder import Folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, store):
    return Folder(tmp_path_factory.mktemp("work") / "a folder", store)
