"""The files of /ui. They hold no data, so anyone may fetch them."""

from ..server import Client, Request

PATHS = [b"/ui"]


async def serve(request: Request, client: Client) -> None:
    client.reply(200, b"", b"content-type: text/html\r\n")
