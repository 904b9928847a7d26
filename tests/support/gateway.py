import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

PREFIX = "/tools/baton"


class Gateway(ThreadingHTTPServer):
    """A reverse proxy that serves `target` under a prefix, with a new connection for each request.

    It rewrites `Host`, as nginx does by default. Any other path is a blank page of its own origin.
    """

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = urlsplit(target).netloc
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}{PREFIX}/"
        self.is_cut = False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.server.is_cut or not self.path.startswith(PREFIX):
            self.send_response(502 if self.server.is_cut else 200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            return
        headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
        connection = http.client.HTTPConnection(self.server.target)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request(self.command, self.path.removeprefix(PREFIX), body, headers)
            reply = connection.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while data := reply.read1():
                self.wfile.write(data)

    do_GET = do_POST = _relay

    def log_message(self, *_):
        pass
