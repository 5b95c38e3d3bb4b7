from pathlib import Path

import pytest

from support.real_stack import RealStack
from support.tiny_model import save_tiny_model

TEMPLATE = Path(__file__).parents[1] / "support" / "agent_template.jinja"
TOOL_CALL = '<tool_call>{"name": "look", "arguments": {"room": "attic"}}</tool_call>'


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caching")
    flags = [f"--chat-template={TEMPLATE}", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    model = save_tiny_model(folder / "model", reflex=("<act>", TOOL_CALL))
    options = ["--workers=1", "--ttl-policy=fixed", "--ttl=10m", "--min-cache-tokens=200"]
    with RealStack(folder, *options, "--", *flags, model=model) as stack:
        yield stack
