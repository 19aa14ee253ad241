"""A timeout for receiving requests. uvicorn has one only between the requests of a connection."""

import asyncio
import json

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

RECEIVE_TIMEOUT = 20  # In seconds.
MIN_UPLOAD_RATE = 1000  # In bytes per second.


class ReceiveTimeoutProtocol(H11Protocol):
    """Closes a connection whose request headers or body do not arrive before a deadline.

    Each received byte extends the deadline by 1 / `MIN_UPLOAD_RATE` seconds, to at most
    `RECEIVE_TIMEOUT` from now. A complete request may wait for its response indefinitely.
    """

    _receive_deadline: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override, unused-ignore]
        super().connection_made(transport)
        self._reset_deadline()
        self._check_deadline()

    def data_received(self, data: bytes) -> None:
        extended_deadline = self._receive_deadline + len(data) / MIN_UPLOAD_RATE
        self._receive_deadline = min(extended_deadline, self.loop.time() + RECEIVE_TIMEOUT)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._reset_deadline()
        super().on_response_complete()

    def _reset_deadline(self) -> None:
        self._receive_deadline = self.loop.time() + RECEIVE_TIMEOUT

    def _check_deadline(self) -> None:
        if self.transport.is_closing():
            return
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            self._reset_deadline()
        if self.loop.time() < self._receive_deadline:
            self.loop.call_at(self._receive_deadline, self._check_deadline)
            return
        if self.conn.our_state is h11.SEND_RESPONSE:
            self._send_timeout_response()
        self.transport.close()

    def _send_timeout_response(self) -> None:
        detail = (
            f"The upload stalled for {RECEIVE_TIMEOUT} s, or stayed below {MIN_UPLOAD_RATE} "
            "bytes/s. Send it again"
        )
        body = json.dumps({"detail": detail}).encode()
        headers = [
            ("content-type", "application/json"),
            ("content-length", str(len(body))),
            ("connection", "close"),
        ]
        response = h11.Response(status_code=408, headers=headers, reason="Request Timeout")
        for event in (response, h11.Data(body), h11.EndOfMessage()):
            self.transport.write(self.conn.send(event) or b"")
