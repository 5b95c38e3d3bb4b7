import pytest

from support.router_process import RouterProcess
from support.scripted_worker import ScriptedWorker


@pytest.fixture
def start_workers():
    started = []

    def start(count, **options):
        started.extend(new := [ScriptedWorker(**options) for _ in range(count)])
        return new

    yield start
    for worker in started:
        worker.stop()


@pytest.fixture
def workers(start_workers):
    return start_workers(2)


@pytest.fixture
def start_router(tmp_path):
    started = []

    def start(workers, **settings):
        urls = [worker.url for worker in workers]
        started.append(RouterProcess(tmp_path / f"router-{len(started)}.log", urls, **settings))
        return started[-1]

    yield start
    for router in started:
        router.stop()
        assert "Traceback" not in router.log.read_text()


@pytest.fixture
def router(start_router, workers):
    return start_router(workers)
