"""Reaches each process of a server that has --api-server-count."""

import http.client
import json
import re
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import Server
from tests.support.tools import eventually


class Frontend:
    """Reaches one of a server's processes, by connecting until the kernel picks it."""

    call, refusal, complete = Server.call, Server.refusal, Server.complete
    workers, legs, wait_for = Server.workers, Server.legs, Server.wait_for

    def __init__(self, server, pid):
        self.server, self.pid = server, pid

    @contextmanager
    def open(self, route, body=None, *, method=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = self.server.headers if headers is None else headers
        with closing(eventually(self._connect)) as connection:
            connection.request(method or ("GET" if data is None else "POST"), route, data, headers)
            with connection.getresponse() as response:
                yield response

    def scrape(self):
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [(f.type, s) for f in families for s in f.samples]
        figures = {(s.name, *sorted(s.labels.values())): (kind, s.value) for kind, s in samples}
        assert len(figures) == len(samples)
        return figures

    def total(self, name):
        return sum(value for key, (_, value) in self.scrape().items() if key[0] == name)

    def _connect(self):
        connection = http.client.HTTPConnection(urlsplit(self.server.url).netloc, timeout=1)
        try:
            connection.request("GET", "/health")
            connection.getresponse().read()
        except OSError:  # it has reached one that a test has frozen or killed
            return connection.close()
        connection.sock.settimeout(60)
        ours = connection.sock.getsockname()
        if any(each.raddr == ours for each in psutil.Process(self.pid).net_connections("tcp4")):
            return connection
        return connection.close()


def frontends(server):
    """Those that are ready, in order."""
    listed = server.call("/cluster")["frontends"]
    return [Frontend(server, each["pid"]) for each in listed if each["state"] == "ready"]


def successor_of(lost):
    """Waits for the frontend that replaces one which has been killed."""

    def settled():
        found = re.findall(r"(frontend-\d+) shares the port, with pid (\d+)", lost.server.log)
        name = next(name for name, pid in found if int(pid) == lost.pid)
        return (pid := int(dict(found)[name])) != lost.pid and Frontend(lost.server, pid)

    return eventually(settled, 60)
