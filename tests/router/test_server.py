"""HTTP as clients really speak it, and input past the limits."""

import json
import random
import ssl

import pytest
import trustme

from support.router_process import CHAT, PATHS, read_until, request_for

BODY = json.dumps(request_for(CHAT)).encode()


def error_of(response, path):
    assert (response.json().get("type") == "error") == (path == "/v1/messages")
    return response.json()["error"]["message"]


@pytest.mark.parametrize("path", PATHS)
def test_malformed_bodies_get_a_400_that_names_the_cause(router, workers, path):
    for body, cause in [
        (b'{"model": "mock", "messages": [{"role": "us', "truncated"),
        (b'{"messages":' + b"[" * 50_000 + b"]" * 50_000 + b"}", "nested"),
        (b'{"x":' + b"[" * 300 + b"]" * 300 + b',"messages":[],"input":[],"prompt":[]}', None),
        (b"", "JSON"),
        (b"[]", "object"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b'{"model": 3}', "$.model"),
        (b'{"model": "mock"}', "is missing"),
    ]:
        response = router.http.post(path, content=body)
        assert response.status_code == (400 if cause else 200)
        assert not cause or cause in error_of(response, path)
    assert sum(len(worker.received) for worker in workers) == 1


def test_a_200_mb_body_is_refused_without_being_held(router):
    before = router.memory_mb()
    with router.connect() as connection:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\ncontent-length: 200000000\r\n\r\n")
        assert b" 413 " in read_until(connection, b"request_too_large")
    assert router.http.post(CHAT, content=b" " * 200_000_000).status_code == 413
    assert router.memory_mb() < before + 20
    chunked = router.http.post(CHAT, content=(b" " * 1_000_000 for _ in range(200)))
    assert chunked.status_code == 413 and "64,000,000 bytes" in chunked.text


def test_a_large_prompt_passes_and_a_body_of_countless_values_does_not(router):
    assert router.post(CHAT, ["some words, and more " * 1_500_000]).status_code == 200
    assert router.http.post(CHAT, content=b'{"messages":[' + b"[]," * 10_000_000 + b"[]]}").status_code == 413


def test_a_client_that_trickles_headers_is_timed_out(start_router, workers):
    router = start_router(workers, header_timeout_s=0.5)
    with router.connect() as connection, router.connect() as silent:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\n")
        connection.settimeout(0.1)
        for _ in range(100):
            connection.sendall(b"x: y\r\n")
            try:
                reply = connection.recv(4096)
                break
            except TimeoutError:
                reply = b""
        assert b" 408 " in reply and b'{"type":"error"' in reply
        assert silent.recv(1) == b""


@pytest.mark.parametrize("head", [b"x: " + b"y" * 300_000, b"x: y\r\n" * 50_000], ids=["one", "many"])
def test_endless_headers_are_refused(router, head):
    with router.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n" + head)
        assert b" 431 " in read_until(connection, b"}}")


@pytest.mark.parametrize(
    "head",
    [
        b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n",
        b"expect: 100-continue\r\n",
        b"connection: close\r\n",
    ],
)
def test_the_habits_of_other_clients(router, head):
    with router.send(request_for(CHAT), head=head) as connection:
        assert b"HTTP/1.1 200 " in read_until(connection, b"usage")


def test_a_request_cut_anywhere_gives_the_same_reply(router):
    request = b"POST %b HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\nx: y\r\n\r\n"
    request %= (CHAT.encode(), len(BODY), BODY)
    with router.connect() as connection:
        connection.setsockopt(6, 1, 1)  # TCP_NODELAY
        for cut in range(1, len(request)):
            connection.sendall(request[:cut])
            router.http.get("/health")  # lets the router read the first part alone
            connection.sendall(request[cut:])
            assert read_until(connection, b"}}}").startswith(b"HTTP/1.1 200 ")


def test_http_10_gets_an_unchunked_stream(router):
    body = json.dumps(request_for(CHAT, stream=True)).encode()
    with router.connect() as connection:
        connection.sendall(b"POST %b HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body))
        reply = connection.makefile("rb").read()
    assert b"chunked" not in reply and reply.endswith(b"data: [DONE]\n\n")


def test_a_pipelined_request_is_not_mixed_into_the_first(router):
    request = b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(BODY), BODY)
    with router.connect() as connection:
        connection.sendall(request * 2)
        reply = connection.makefile("rb").read()
    assert reply.count(b"HTTP/1.1 200") == 1 and b"connection: close" in reply


def test_damaged_requests_never_take_the_router_down(router):
    chance = random.Random(0)
    request = b"POST %b HTTP/1.1\r\nupgrade: x\r\nconnection: upgrade\r\ncontent-length: %d\r\n\r\n%b"
    request %= (CHAT.encode(), len(BODY), BODY)
    for _ in range(1500):
        damaged = bytearray(request)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(damaged))
            damaged[at : at + chance.randint(0, 9)] = chance.choice([b"", b"\r\n", b"\0", b"\xff", b"9" * 30, b"{"])
        with router.connect() as connection:
            connection.sendall(damaged)
    assert router.post().status_code == 200
    router.wait_until_idle()


def test_tls(start_router, workers, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    router = start_router(workers, verify=trust, ssl_certfile=str(tmp_path / "both.pem"))
    assert router.url.startswith("https:")
    assert router.post(stream=True).text.endswith("[DONE]\n\n")
    assert router.http.post("/nothing", content=b"x" * 1_000_000).status_code == 404
