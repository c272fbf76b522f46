from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These files cannot import pytest, to mark their own tests."""
    for item in items:
        if item.path.parent == Path(__file__).parent and item.cls.is_slow:
            item.add_marker(pytest.mark.slow)
