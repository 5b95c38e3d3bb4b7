import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two lanes. Engines run one stack at a time, as they need the memory and check /dev/shm for leftovers."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("vllm" if item.get_closest_marker("vllm") else "quick"))
