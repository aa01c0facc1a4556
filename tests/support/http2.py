"""gRPC calls over bare HTTP/2, which shows the frames that a gRPC library hides."""

import ctypes
import socket
import struct
from typing import Any

import hpack
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ResponseReceived, TrailersReceived
from h2.settings import SettingCodes
from hyperframe import frame as frames

from support.client import TIMEOUT_SECONDS


def _connect(address: str) -> tuple[socket.socket, H2Connection]:
    host, port = address.rsplit(":", 1)
    connection = H2Connection(H2Configuration(header_encoding="ascii"))
    connection.initiate_connection()
    return socket.create_connection((host, int(port)), TIMEOUT_SECONDS), connection


def _write_call(connection: H2Connection, address: str, method: str, request: Any) -> None:
    stream, path = connection.get_next_available_stream_id(), f"/lockstep.v1.InferenceService/{method}"
    route = [(":method", "POST"), (":scheme", "http"), (":authority", address), (":path", path)]
    connection.send_headers(stream, [*route, ("content-type", "application/grpc"), ("te", "trailers")])
    body = request.SerializeToString()
    connection.send_data(stream, struct.pack(">BI", 0, len(body)) + body, end_stream=True)


class BareCall:
    """Sends a small request. Closing drops the connection without a word, as a crashed client does."""

    def __init__(self, address: str, method: str, request: Any, *, window: int = 0) -> None:
        """A `window` lets the server send that many bytes before it hears from the client again."""
        self._socket, self._connection = _connect(address)
        if window:
            self._connection.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
            self._connection.increment_flow_control_window(window)
        _write_call(self._connection, address, method, request)
        self._socket.sendall(self._connection.data_to_send())

    def _headers(self, kind: type[ResponseReceived | TrailersReceived]) -> dict[Any, Any]:
        while data := self._socket.recv(1 << 16):
            for event in self._connection.receive_data(data):
                if isinstance(event, kind):
                    return dict(event.headers)
            self._socket.sendall(self._connection.data_to_send())
        raise ConnectionError("the server hung up before it sent the headers")

    def first_headers(self) -> dict[Any, Any]:
        return self._headers(ResponseReceived)

    def trailers(self) -> dict[Any, Any]:
        return self._headers(TrailersReceived)

    def close(self) -> None:
        self._socket.close()


class BareConnection:
    """Reads frames itself, since h2 takes any GOAWAY for the end of all calls."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._socket, self._writer = _connect(address)
        self._reader = self._socket.makefile("rb")
        self._socket.sendall(self._writer.data_to_send())
        self._headers = hpack.Decoder()
        assert isinstance(self._next_frame(), frames.SettingsFrame)

    def encode_call(self, method: str, request: Any) -> bytes:
        _write_call(self._writer, self._address, method, request)
        return self._writer.data_to_send()

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def vanish(self) -> None:
        """The kernel drops all that comes for this socket from now on, as if its host were off."""
        attach_filter, return_nothing = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
        program = struct.pack("HP", 1, ctypes.addressof(return_nothing))
        self._socket.setsockopt(socket.SOL_SOCKET, attach_filter, program)

    def _next_frame(self) -> Any:
        if not (head := self._reader.read(9)):
            raise ConnectionError("the server hung up")
        frame, size = frames.Frame.parse_frame_header(memoryview(head))
        frame.parse_body(memoryview(self._reader.read(size)))
        return frame

    def goaway(self) -> tuple[int, int]:
        """The last stream and the error code of the next GOAWAY."""
        while not isinstance(frame := self._next_frame(), frames.GoAwayFrame):
            pass
        return frame.last_stream_id, frame.error_code

    def status(self) -> str:
        """Of the next call to end."""
        while True:
            if isinstance(frame := self._next_frame(), frames.HeadersFrame):
                headers: dict[Any, Any] = dict(self._headers.decode(frame.data))
                if "grpc-status" in headers:
                    return str(headers["grpc-status"])

    def close(self) -> None:
        self._reader.close()
        self._socket.close()
