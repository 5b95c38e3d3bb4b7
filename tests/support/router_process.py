"""The router as a process of its own."""

import json
import os
import re
import socket
import subprocess
import sys

import anthropic
import httpx
import openai
import psutil

from support.processes import wait_for

SECRET = "cluster-secret"
ADMIN = {"authorization": f"Bearer {SECRET}"}
CHAT = "/v1/chat/completions"
PATHS = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]


def request_for(path, turns=("Hello",), system="", **extra):
    """`turns` alternate between the user and the assistant."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    fields = {
        CHAT: {"messages": [{"role": "system", "content": system}, *messages]},
        "/v1/completions": {"prompt": "\n".join([system, *turns])},
        "/v1/responses": {"instructions": system, "input": messages},
        "/v1/messages": {"system": system, "messages": messages, "max_tokens": 100},
    }
    return {"model": "mock"} | fields[path] | extra


class RouterProcess:
    def __init__(self, log, urls, verify=True, **settings):
        defaults = {"workers": urls, "port": 0, "secret": SECRET, "probe_interval_s": 0.1}
        environment = os.environ | {"KVLANE_SETTINGS": json.dumps(defaults | settings)}
        self.log = log
        with log.open("w") as output:
            command = [sys.executable, "-m", "kvlane.deploy.services", "router"]
            self.process = subprocess.Popen(command, env=environment, stderr=output)
        found = wait_for(lambda: re.search(r"Routing at (\S+:(\d+))", log.read_text()), 30, 0.02)
        self.url, self.port = found[1], int(found[2])
        self.http = httpx.Client(
            base_url=self.url, timeout=30, verify=verify, limits=httpx.Limits(max_connections=None)
        )

    def stop(self):
        self.http.close()
        self.process.kill()
        self.process.wait()

    def post(self, path=CHAT, *arguments, headers=None, **options):
        return self.http.post(path, json=request_for(path, *arguments, **options), headers=headers)

    def worker_for(self, *arguments, **options):
        return self.post(*arguments, **options).raise_for_status().headers["x-kvlane-worker"]

    def send(self, body, path=CHAT, head=b""):
        """A socket on which the request has been sent and nothing read."""
        data = json.dumps(body).encode()
        connection = self.connect()
        connection.sendall(
            b"POST %b HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % (path.encode(), head, len(data), data)
        )
        return connection

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=20)

    def stats(self):
        return self.http.get("/stats", headers=ADMIN).json()

    def wait_until_idle(self):
        wait_for(lambda: not any(w["running_requests"] or w["context_tokens"] for w in self.stats()["workers"]))

    def memory_mb(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def sdk_stream(self, path, **extra):
        """The official client's events."""
        request = request_for(path, stream=True, **extra)
        if path == "/v1/messages":
            return anthropic.Anthropic(base_url=self.url, api_key="k", max_retries=0).messages.create(**request)
        client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="k", max_retries=0)
        resource = {CHAT: client.chat.completions, "/v1/completions": client.completions}.get(path, client.responses)
        return resource.create(**request)


def read_until(connection, mark):
    data = b""
    while mark not in data:
        piece = connection.recv(65536)
        assert piece, data
        data += piece
    return data
