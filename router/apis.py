"""What differs between the four APIs: where the prompt is, how errors look, and the landmarks of a stream."""

from dataclasses import dataclass
from typing import Any

import msgspec

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class ApiError(Exception):
    """Becomes the reply, in the shape of the API that was called."""

    def __init__(self, status: int, message: str, retry_after_s: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s
        self.code = code


@dataclass(frozen=True, eq=False)
class Api:
    name: str
    turns_field: str
    system_field: str = "system"
    first_token_mark: bytes = b"data:"
    end_mark: bytes = b"[DONE]"
    tool_mark: bytes = b'"tool_calls":[{'  # quotes in generated text are escaped, so it cannot pose as this
    ping: bytes = b": ping\n\n"

    def status_of(self, error: ApiError) -> int:
        return 529 if self is MESSAGES and error.status == 429 else error.status

    def error_body(self, error: ApiError) -> bytes:
        return msgspec.json.encode(self._error(error))

    def error_event(self, error: ApiError) -> bytes:
        body = self._error(error)
        if self is RESPONSES:
            # The flat fields are the documented event; the nested `error` is what makes the SDK raise.
            body |= {"type": "error", "code": "server_error", "message": str(error), "sequence_number": -1}
        name = b"event: error\n" if self in (MESSAGES, RESPONSES) else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(body))

    def _error(self, error: ApiError) -> dict[str, Any]:
        status = self.status_of(error)
        kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        if self is MESSAGES:
            details = {"details": {"error_code": error.code}} if error.code else {}
            return {"type": "error", "error": {"type": kind, "message": str(error)} | details}
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


CHAT = Api("chat", "messages")
COMPLETIONS = Api("completions", "prompt")
RESPONSES = Api(
    "responses",
    "input",
    "instructions",
    first_token_mark=b".delta",  # its opening events come before the prefill
    end_mark=b'"usage":{',
    tool_mark=b'"type":"function_call"',
)
MESSAGES = Api(
    "messages",
    "messages",
    "system",
    end_mark=b"message_stop",
    tool_mark=b'"type":"tool_use"',
    ping=b'event: ping\ndata: {"type":"ping"}\n\n',
)

API_BY_PATH = {
    b"/v1/chat/completions": CHAT,
    b"/v1/completions": COMPLETIONS,
    b"/v1/responses": RESPONSES,
    b"/v1/messages": MESSAGES,
}
COUNT_TOKENS_PATH = b"/v1/messages/count_tokens"


def api_of(path: bytes) -> Api:
    """Whose error shape a caller of `path` expects."""
    return API_BY_PATH.get(path) or (MESSAGES if path.startswith(b"/v1/messages") else CHAT)
