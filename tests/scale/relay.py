"""A relay in front of the S3 server, which counts what passes and can play an outage."""

import re
import select
import socket
import socketserver
import threading
from collections import Counter
from contextlib import suppress

from s3_server import HOST

_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /\S* HTTP/1\.1\r\n")


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__((HOST, 0), _Pipe)
        self.target, self.port = target, self.server_address[1]
        self.failures = 0  # so many more connections are dropped
        self.counts = Counter()  # requests by verb, and bytes "up" and "down"
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Pipe(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with suppress(OSError), socket.create_connection((HOST, relay.target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (sender := select.select([client, server], [], [])[0][0]).recv(1 << 20):
                with relay.lock:
                    if relay.failures > 0:
                        relay.failures -= 1
                        return
                    relay.counts["up" if sender is client else "down"] += len(data)
                    if sender is client and (request := _REQUEST.match(data)):
                        relay.counts[request[1].decode()] += 1
                (server if sender is client else client).sendall(data)
