"""The files of /ui. They hold no data, so anyone may fetch them."""

import asyncio
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from ..apis import ApiError
from ..server import Client, Request

FOLDER = Path(__file__).with_name("ui")
PLOTLY_PATH = b"/ui/plotly.min.js"
TYPES = {".html": b"text/html", ".css": b"text/css", ".js": b"text/javascript"}
# Plotly styles its plots inline. Scripts get no such exception.
POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
FILES = {b"/ui/" + file.name.encode(): file for file in sorted(FOLDER.iterdir()) if file.suffix in TYPES}
FILES[b"/ui"] = FILES.pop(b"/ui/index.html")
PATHS = [*FILES, PLOTLY_PATH, b"/ui/"]


async def serve(request: Request, client: Client) -> None:
    if request.path == b"/ui/":  # the page's links are relative, so that it works behind a proxy's prefix
        client.reply(308, b"", b"location: ../ui\r\n")
        return
    body, tag, headers = await asyncio.to_thread(_load, request.path)
    if tag in request.headers.get(b"if-none-match", b""):
        client.write(b"", client.head(304, headers, len(body)), last=True)
    else:
        client.reply(200, body, headers)


@cache
def _load(path: bytes) -> tuple[bytes, bytes, bytes]:
    """The body, its ETag and its headers. Browsers keep a file but ask each time, so an upgrade shows at once."""
    file = _plotly_file() if path == PLOTLY_PATH else FILES[path]
    body = file.read_bytes()
    tag = b'"%b"' % xxh3_64_hexdigest(body).encode()
    headers = {
        b"content-type": TYPES[file.suffix] + b"; charset=utf-8",
        b"cache-control": b"no-cache",
        b"etag": tag,
        b"content-security-policy": POLICY,
        b"x-content-type-options": b"nosniff",
    }
    return body, tag, b"".join(b"%b: %b\r\n" % header for header in headers.items())


def _plotly_file() -> Path:
    """Found without importing plotly, whose Python the router has no use for."""
    spec = find_spec("plotly")
    if spec and spec.origin and (file := Path(spec.origin).parent / "package_data" / "plotly.min.js").is_file():
        return file
    raise ApiError(404, "The plots need the plotly package. Install it with `pip install plotly`.")
