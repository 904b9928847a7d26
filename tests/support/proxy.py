import contextlib
import socket
import threading


class Proxy:
    """Forwards loopback connections, and flips a bit or cuts the reply at one offset of each."""

    def __init__(self, target, fault, offset):
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._fault, self._offset = fault, offset
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                for ends in [(near, far, -1), (far, near, self._offset)]:
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink, offset):
        with source, contextlib.suppress(OSError):
            while data := bytearray(source.recv(65536)):
                if 0 <= offset < len(data):
                    if self._fault == "cut":
                        sink.sendall(data[:offset])
                        break
                    data[offset] ^= 1
                offset -= len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
