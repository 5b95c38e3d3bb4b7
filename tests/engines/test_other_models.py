"""Engines of other shapes, each ended by another signal."""

import signal

import pytest

from kvlane.deploy.machine import inspect_machine
from support.processes import wait_for
from support.real_stack import RealStack, opening, same_answer
from support.tiny_model import save_tiny_model

pytestmark = pytest.mark.vllm
on_cpu = pytest.mark.skipif(bool(inspect_machine().gpus), reason="written for CPU workers")


def end_with(stack, number):
    processes = stack.descendants()
    stack.process.send_signal(number)
    stack.assert_gone(processes)
    return stack.process.wait(20)


@on_cpu
def test_tensor_parallel_ranks_share_the_pool_and_sigkill_leaves_nothing(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    with RealStack(tmp_path, "--workers=1", "--", "-tp", "2", model=model) as stack:
        assert len(stack.pools_mapped()) == 2
        messages = opening("lamp")
        expected, _ = stack.chat(messages)
        stack.clear_gpu_caches()
        completion, record = stack.chat(messages)
        assert record["dram_tokens"] > 0.9 * record["prompt_tokens"] and same_answer(completion, expected)
        end_with(stack, signal.SIGKILL)


@on_cpu
def test_new_weights_under_the_same_name_share_no_blocks_and_sigterm_leaves_nothing(tmp_path):
    model = save_tiny_model(tmp_path / "model", seed=1)
    with RealStack(tmp_path, "--workers=1", model=model) as stack:
        messages = opening("lamp")
        before, _ = stack.chat(messages)
        wait_for(lambda: stack.stats()["store"]["blocks"])
        save_tiny_model(model, seed=2)
        stack.worker_process("worker-0").kill()
        wait_for(lambda: not stack.stats()["workers"][0]["up"])
        stack.wait_until_whole()
        after, record = stack.chat(messages)
        assert record["cached_tokens"] == 0 and not same_answer(before, after)
        assert end_with(stack, signal.SIGTERM) == 0
        assert not stack.folder.exists()


@on_cpu
def test_a_sliding_window_model_runs_without_the_pool_and_ctrl_c_leaves_nothing(tmp_path):
    model = save_tiny_model(tmp_path / "model", architecture="Mistral", sliding_window=128)
    with RealStack(tmp_path, "--workers=1", model=model) as stack:
        assert "the pool does not support a sliding-window or hybrid model" in stack.output
        messages = opening("lamp")
        first, _ = stack.chat(messages)
        second, record = stack.chat(messages)
        assert record["gpu_tokens"] > 0 and same_answer(first, second)
        assert stack.stats()["store"]["blocks"] == 0
        assert end_with(stack, signal.SIGINT) == 0


def test_a_model_that_fails_to_load_is_reported_with_its_log_and_leaves_nothing(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "no-such-type"}')
    with RealStack(tmp_path, "--workers=1", model=tmp_path / "model", wait=False) as stack:
        processes = wait_for(lambda: len(found := stack.descendants()) >= 6 and found, 60)
        assert stack.process.wait(200) == 1
        assert "worker-0 exited with status 1 while starting" in stack.output and "no-such-type" in stack.output
        stack.assert_gone(processes)
