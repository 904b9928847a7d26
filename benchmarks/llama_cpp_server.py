"""Lets `baton bench` time llama.cpp in process, through `Llama.eval`, in turn with real servers.

    python benchmarks/llama_cpp_server.py MODEL.gguf PORT THREADS      # needs llama-cpp-python

It computes a whole answer and then replies once, so llama.cpp pays nothing for streaming, sampling
or detokenising. Only throughput with one user means anything here.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from llama_cpp import Llama

path, port, threads = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
llama = Llama(
    path, n_ctx=2048, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.reply(json.dumps({"data": [{"id": "llama.cpp"}]}))

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        llama.reset()
        llama.eval(request["prompt"])
        for token in range(request["max_tokens"] - 1):
            llama.eval([1000 + token])
        event = {"choices": [{"text": ""}], "usage": {"completion_tokens": request["max_tokens"]}}
        self.reply(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n")

    def reply(self, body: str) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())


HTTPServer(("127.0.0.1", port), Handler).serve_forever()
