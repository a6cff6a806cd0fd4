"""Read and write the messages of the endpoint picker protocol."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from stoker_router.http.errors import Response
from stoker_router.picker.protocol_pb2 import (
    HeaderMutation,
    HeaderValueOption,
    HttpHeaders,
    ProcessingRequest,
    ProcessingResponse,
    ProtocolConfiguration,
)

_DESTINATION = "x-gateway-destination-endpoint"
# Some gateways take no larger message than 64 KiB.
_PIECE_BYTES = 62_000
#: Pseudo-headers aside, these stay as the gateway has them.
_THE_GATEWAYS_OWN = frozenset({b"host", b"connection", b"transfer-encoding"})


def streams_bodies(first: ProcessingRequest) -> bool:
    """A gateway that does not say how it is set up is believed."""
    config, wanted = first.protocol_config, ProtocolConfiguration.FULL_DUPLEX_STREAMED
    modes = {config.request_body_mode, config.response_body_mode}
    return modes == {wanted} or not first.HasField("protocol_config")


def headers_of(part: HttpHeaders) -> dict[bytes, bytes]:
    """A repeated header's values are joined, as on the client port."""
    headers: dict[bytes, bytes] = {}
    for header in part.headers.headers:
        name, value = header.key.lower(), header.raw_value or header.value
        if name in headers:
            value = headers[name] + (b"; " if name == b"cookie" else b", ") + value
        headers[name] = value
    return headers


def subset_hint(message: ProcessingRequest) -> set[str] | None:
    """The only addresses that the gateway allows, if it names any. An empty list allows none."""
    hint = message.metadata_context.filter_metadata.get("envoy.lb.subset_hint")
    if hint is None or (value := hint.fields.get(f"{_DESTINATION}-subset")) is None:
        return None
    entries = [each.string_value for each in value.list_value.values]
    return {address.strip() for address in entries or value.string_value.split(",")}


def served_by(message: ProcessingRequest) -> str | None:
    balancer = message.metadata_context.filter_metadata.get("envoy.lb")
    value = balancer.fields.get(f"{_DESTINATION}-served") if balancer else None
    return value.string_value if value else None


def destination(
    addresses: Sequence[str], received: Mapping[bytes, bytes], lines: bytes
) -> ProcessingResponse:
    """Where the request goes, and the changes that turn the `received` headers into `lines`."""
    message, listed = ProcessingResponse(), ",".join(addresses)
    wanted = dict(_pairs(lines)) | {_DESTINATION.encode(): listed.encode()}
    mutation = message.request_headers.response.header_mutation
    mutation.remove_headers.extend(received.keys() - wanted.keys() - _THE_GATEWAYS_OWN)
    _set(mutation, wanted.items() - received.items())
    message.dynamic_metadata.update({"envoy.lb": {_DESTINATION: listed}})
    return message


def request_body(body: bytes, is_last: bool) -> Iterator[ProcessingResponse]:
    return _pieces("request_body", body, is_last)


def request_trailers() -> ProcessingResponse:
    return ProcessingResponse(request_trailers={})


def response_headers(added: bytes) -> ProcessingResponse:
    message = ProcessingResponse(response_headers={})
    _set(message.response_headers.response.header_mutation, _pairs(added))
    return message


def response_body(body: bytes, is_last: bool) -> Iterator[ProcessingResponse]:
    return _pieces("response_body", body, is_last)


def response_trailers() -> ProcessingResponse:
    return ProcessingResponse(response_trailers={})


def immediate(response: Response, added: bytes) -> ProcessingResponse:
    """The router's own answer. If another has begun, the gateway breaks that off instead."""
    message = ProcessingResponse()
    answer = message.immediate_response
    answer.status.code, answer.body = response.status, response.body
    _set(answer.headers, _pairs(response.headers + added))
    return message


def _pieces(part: str, body: bytes, is_last: bool) -> Iterator[ProcessingResponse]:
    # The end is sent even when no bytes are left.
    for start in range(0, max(len(body), is_last), _PIECE_BYTES):
        message = ProcessingResponse()
        piece = getattr(message, part).response.body_mutation.streamed_response
        piece.body = body[start : start + _PIECE_BYTES]
        piece.end_of_stream = is_last and start + _PIECE_BYTES >= len(body)
        yield message


def _pairs(lines: bytes) -> Iterator[tuple[bytes, bytes]]:
    for line in lines.splitlines():
        name, _, value = line.partition(b": ")
        yield name.lower(), value


def _set(mutation: HeaderMutation, headers: Iterable[tuple[bytes, bytes]]) -> None:
    for name, value in headers:
        option = mutation.set_headers.add()
        option.header.key, option.header.raw_value = name, value
        option.append_action = HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD
