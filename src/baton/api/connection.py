"""uvicorn's HTTP/1.1 connection, with limits that uvicorn lacks.

- A request's headers have a deadline and a size limit, so a client that sends nothing, or never
  stops, cannot hold a connection for long.
- After an early reply, such as a 413, the rest of the body is read and dropped. Closing with unread
  data would reset the connection, and most clients would never see the reply.
- An `Upgrade` header is ignored, and the request is served as HTTP/1.1. curl and Java's HttpClient
  offer `h2c` this way.
"""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_SECONDS = 20.0
MAX_HEAD_BYTES = 1 << 20
_DISCARD_SECONDS = 60.0


class Connection(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle | None = None
    _head_bytes = 0
    _in_body = False
    _closes_after_body = False  # the client sent `Connection: close`, or speaks HTTP/1.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_in(HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += 0 if self._in_body else len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers exceed {MAX_HEAD_BYTES} bytes.")
        elif self.cycle is None or self.cycle.response_complete:
            self._close_in(_DISCARD_SECONDS if self._in_body else HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._cancel_deadline()
        self._head_bytes, self._in_body = 0, True
        self._closes_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._cancel_deadline()
        self._in_body = False
        if self._closes_after_body:
            self.shutdown()

    def _parse(self, data: bytes) -> None:
        """httptools skips the body of a request to upgrade, so parse that again as a plain one."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as upgrade:
                headers = [b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"]
                if len(headers) == len(self.headers):  # a CONNECT
                    break
                version = self.parser.get_http_version().encode()
                line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
                data = b"\r\n".join([line, *headers, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
        self.logger.warning(message := "Invalid HTTP request received.")
        return self.send_400_response(message)

    def _close_in(self, seconds: float) -> None:
        """Sets a deadline for closing. An existing one stays, so more bytes cannot postpone it."""
        self._deadline = self._deadline or self.loop.call_later(seconds, self.transport.close)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None
