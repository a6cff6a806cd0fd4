"""The router's own errors, in the shape of the route's API."""

from typing import Any

import orjson
from aiohttp import web

from stoker.wire.apis import Shape

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class RouterError(Exception):
    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}

    def document(self, anthropic: bool) -> dict[str, Any]:
        if anthropic:
            kind = "api_error" if self.status >= 500 else "invalid_request_error"
            error = {"type": _ANTHROPIC_TYPES.get(self.status, kind), "message": str(self)}
            return {"type": "error", "error": error}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def response(self, path: str) -> web.Response:
        response = json_response(self.document(path.startswith("/v1/messages")), self.status)
        response.headers.update(self.headers)
        if self.status == 503:
            response.headers["retry-after"] = "1"
        return response

    def event(self, shape: Shape) -> bytes:
        """For a stream that has already begun."""
        document = self.document(shape is Shape.MESSAGES)
        if shape is Shape.RESPONSES:
            document |= {"type": "error", "code": self.code, "message": str(self), "param": None}
        name = b"event: error\n" if "type" in document else b""
        return b"%bdata: %b\n\n" % (name, orjson.dumps(document))


def json_response(document: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(document), status=status, content_type="application/json")
