"""ASGI middleware that closes every path of a worker to callers without the cluster's secret.

vLLM's own --api-key leaves paths open, among them /invocations, which runs the model.
"""

import hmac

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..proto.secret import bearer, cluster_secret

MESSAGE = "This is a kvlane worker. Send requests to the router."


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._expected = bearer(cluster_secret())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(offered, self._expected):
            await self._app(scope, receive, send)
        else:
            refusal = {"error": {"message": MESSAGE, "type": "authentication_error"}}
            await JSONResponse(refusal, 401)(scope, receive, send)
