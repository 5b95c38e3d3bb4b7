import pytest

from support.real_stack import RealStack


@pytest.fixture(scope="package")
def shared_stack(tmp_path_factory):
    # Each worker's own cache holds 6,144 tokens, so the tests can fill it.
    flags = ["--dtype=float32", "--num-gpu-blocks-override=97", "--max-model-len=4096"]
    with RealStack(tmp_path_factory.mktemp("stack"), "--workers=2", "--dram=2GiB", "--", *flags) as stack:
        yield stack


@pytest.fixture
def stack(shared_stack):
    shared_stack.wait_until_whole()
    return shared_stack
