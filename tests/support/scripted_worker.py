"""A mock vLLM server whose faults a test chooses."""

import asyncio
import json
import threading
from dataclasses import dataclass

from aiohttp import web
from msgspec.json import encode

from kvlane.benchmarks.mock_replies import stream_events, whole_reply
from kvlane.router.apis import API_BY_PATH

TOOL_CALLS = {
    "chat": {"choices": [{"message": {"tool_calls": [{"id": "1"}]}, "finish_reason": "tool_calls"}]},
    "responses": {"output": [{"type": "function_call"}]},
    "messages": {"content": [{"type": "tool_use"}], "stop_reason": "tool_use"},
}
LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def on_loop(work):
    return asyncio.run_coroutine_threadsafe(work, LOOP).result(60)


@dataclass
class Received:
    path: str
    headers: dict
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)


class ScriptedWorker:
    """`mode` is one of: ok, hold (before any byte), hold-stream (after one token),
    die, die-in-stream, error, error-event, count, flood, tool-call, hold-end (after the last event).
    """

    def __init__(self, models=("mock",), kv_tokens=10_000_000, key=None):
        self.models, self.kv_tokens, self.key = list(models), kv_tokens, key
        self.mode = "ok"
        self.is_frozen = False
        self.on_request = lambda: None
        self.keeps_requests = True
        self.received = []
        self.running = self.aborted = self.flooded_bytes = 0
        self._released = asyncio.Event()
        self.port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        async def start():
            app = web.Application(client_max_size=1 << 28)
            app.router.add_route("*", "/{path:.*}", self._handle)
            self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
            self.port = self._runner.addresses[0][1]

        on_loop(start())

    def stop(self):
        on_loop(self._runner.cleanup())

    def release(self):
        self.mode = "ok"
        LOOP.call_soon_threadsafe(self._released.set)

    async def _handle(self, request):
        if self.is_frozen:
            await asyncio.sleep(600)
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        if request.path == "/health":
            return web.Response()
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": name, "object": "model"} for name in self.models]})
        if request.path == "/metrics":
            return web.Response(
                text=f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{self.kv_tokens // 16}"}} 1'
            )
        received = Received(request.path, request.headers.copy(), await request.read())
        if self.keeps_requests:
            self.received.append(received)
        if request.path.endswith("count_tokens"):
            return web.json_response({"input_tokens": 7})
        self.on_request()
        self.running += 1
        try:
            return await self._generate(request, len(received.raw) // 4, received.json.get("stream"))
        except (asyncio.CancelledError, ConnectionError):
            self.aborted += 1
            raise
        finally:
            self.running -= 1

    async def _generate(self, request, tokens, streams):
        api, mode = API_BY_PATH[request.path.encode()].name, self.mode
        if mode == "hold":
            await self._released.wait()
        if mode == "error" or (mode == "error-event" and not streams):
            return web.json_response({"error": {"message": "the engine is dead"}}, status=500)
        if mode == "tool-call":
            return web.Response(body=encode(whole_reply(api, tokens, 0, 3) | TOOL_CALLS[api]))
        if not streams and mode != "die":
            return web.json_response(whole_reply(api, tokens, 0, 3))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        opening, token, *rest = stream_events(api, tokens, 0, 3)
        if mode == "error-event":
            await response.write(b'data: {"error":{"message":"the engine is dead"}}\n\ndata: [DONE]\n\n')
            return response
        if mode != "die":
            await response.write(opening + token + (token[:20] if mode == "die-in-stream" else b""))
        if mode.startswith("die"):
            await asyncio.sleep(0.05)
            request.transport.abort()
            return response
        if mode == "hold-stream":
            await self._released.wait()
        for number in range(100 if mode == "count" else 0):
            await response.write(token.replace(b" word", b"#%d" % number))
            await asyncio.sleep(0.015 if number % 20 == 0 else 0.001)
        while mode == "flood" and self.flooded_bytes < 100_000_000:
            await response.write(token * 1000)
            self.flooded_bytes += len(token) * 1000
        for event in rest:
            await response.write(event)
        if mode == "hold-end":
            await self._released.wait()
        return response
