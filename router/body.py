"""Reads a request's body, and makes the worker's: the client's own bytes, with kvlane's fields added."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.json import encode

from ..proto.receipts import TICKET_FIELD
from .apis import COMPLETIONS, RESPONSES, Api, ApiError
from .flatten import Flattener
from .prompt import Prompt
from .tenants import Tenant

# Each JSON value costs far more memory decoded than sent, so a large body of tiny values is refused unread.
MAX_VALUES = 2_000_000
# These can replace the prompt, or falsify the usage, so only the router sets them.
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(slots=True)
class Body:
    model: str | None
    prompt: Prompt
    streams: bool
    output_limit: int | None
    for_worker: list[bytes | memoryview]


def read_body(api: Api, raw: bytes, tenant: Tenant, ticket: str | None) -> Body:
    if len(raw) > MAX_VALUES and sum(map(raw.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ApiError(413, f"The body has more than {MAX_VALUES:,} commas and brackets. Send a smaller request.")
    try:
        return _read(api, raw, _decode_object(raw), tenant, ticket)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"The body must be one JSON object in UTF-8: {error}") from None
    except RecursionError:
        raise ApiError(400, "The body's JSON is nested too deeply.") from None


def _read(api: Api, raw: bytes, fields: dict[str, Any], tenant: Tenant, ticket: str | None) -> Body:
    model, own_salt = _optional_text(fields, "model"), _optional_text(fields, "cache_salt")
    turns = fields.get(api.turns_field)
    if api is RESPONSES and fields.get("previous_response_id"):
        raise ApiError(400, "previous_response_id is not supported. Send the whole conversation in `input`.")
    if not isinstance(turns, list | str) and not fields.get("prompt_embeds"):
        raise ApiError(400, f"The field `{api.turns_field}` is missing, or is neither a list nor a string.")
    flattener = Flattener()
    if api is COMPLETIONS:
        text, opening_size = flattener.completion(turns)
    else:
        system = fields.get(api.system_field) if api.system_field else None
        text, opening_size = flattener.conversation(fields.get("tools"), system, turns)

    salt = tenant.salt(own_salt)
    changes: dict[str, Any] = {name: None for name in TRANSFER_FIELDS if name in fields}
    if isinstance(extras := fields.get("vllm_xargs"), dict) and not extras.keys().isdisjoint(TRANSFER_FIELDS):
        changes["vllm_xargs"] = {name: value for name, value in extras.items() if name not in TRANSFER_FIELDS}
    if ticket:
        changes["kv_transfer_params"] = {TICKET_FIELD: ticket}
    if salt != own_salt:
        changes["cache_salt"] = salt
        # vLLM takes a media part's uuid in place of its contents, and does not salt it.
        for part in flattener.media_with_ids:
            part["uuid"] = tenant.salt(part["uuid"])
        if flattener.media_with_ids:
            changes |= {name: fields[name] for name in (api.turns_field, api.system_field) if name in fields}

    limit = next(filter(None, map(fields.get, api.output_limit_fields)), None)
    prompt = Prompt(encode((model, salt)), text, opening_size)
    streams = fields.get("stream") is True
    return Body(
        model, prompt, streams, limit if type(limit) is int and limit > 0 else None, _changed(raw, fields, changes)
    )


def _optional_text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if value is not None and not isinstance(value, str):
        raise ApiError(400, f"The field `{name}` must be a string.")
    return value


def _changed(raw: bytes, fields: dict[str, Any], changes: dict[str, Any]) -> list[bytes | memoryview]:
    """A change to None removes the field. Fields that do not change keep their bytes."""
    if not changes:
        return [raw]
    if fields.keys().isdisjoint(changes):
        return [memoryview(raw)[: raw.rindex(b"}")], b"," + encode(changes)[1:]]
    return [encode({name: value for name, value in (_split_object(raw) | changes).items() if value is not None})]
