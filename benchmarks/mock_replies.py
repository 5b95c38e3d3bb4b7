"""Canned replies in the shape of each API, as vLLM sends them."""

from typing import Any

from msgspec.json import encode

MODEL = "mock"
WORD = " word"


def whole_reply(api: str, prompt: int, cached: int, output: int) -> dict[str, Any]:
    text = WORD * output
    if api == "messages":
        usage = {"input_tokens": prompt - cached, "output_tokens": output, "cache_read_input_tokens": cached}
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL}
        return head | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn", "usage": usage}
    if api == "responses":
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": content}
        usage = {"input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached}, "output_tokens": output}
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": MODEL, "status": "completed"}
        return head | {"output": [item], "usage": usage | {"total_tokens": prompt + output}}
    usage = {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}
    choice = {"text": text} if api == "completions" else {"message": {"role": "assistant", "content": text}}
    return _completion(api, [{"index": 0, "finish_reason": "stop"} | choice]) | {
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}
    }


def stream_events(api: str, prompt: int, cached: int, output: int) -> list[bytes]:
    """An opening, one event for each token, and a closing."""
    whole = whole_reply(api, prompt, cached, output)
    if api == "messages":
        opening = _named("message_start", message=whole | {"content": [], "stop_reason": None})
        opening += _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
        token = _named("content_block_delta", index=0, delta={"type": "text_delta", "text": WORD})
        closing = _named("content_block_stop", index=0)
        closing += _named("message_delta", delta={"stop_reason": "end_turn"}, usage=whole["usage"])
        closing += _named("message_stop")
    elif api == "responses":
        opening = _named("response.created", response=whole | {"output": [], "usage": None, "status": "in_progress"})
        token = _named("response.output_text.delta", item_id="msg_1", output_index=0, content_index=0, delta=WORD)
        closing = _named("response.completed", response=whole)
    else:
        opening, token = (
            _data(_completion(api, [{"index": 0, "finish_reason": None} | choice]))
            for text in ("", WORD)
            for choice in [{"text": text} if api == "completions" else {"delta": {"content": text}}]
        )
        closing = _data(whole | {"choices": []}) + b"data: [DONE]\n\n"
    return [opening, *[token] * output, closing]


def _completion(api: str, choices: list[Any]) -> dict[str, Any]:
    kind = "text_completion" if api == "completions" else "chat.completion"
    return {"id": "cmpl-1", "object": kind, "created": 1, "model": MODEL, "choices": choices}


def _data(payload: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def _named(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), _data({"type": kind} | fields))
