"""Stands between an operator and the API server, and kills the operator at each of its writes."""

import contextlib
import http.server
import json
import ssl
import threading

# These store nothing of a job's.
READS = ("/leases/", "/tokenreviews")


class Saboteur(http.server.ThreadingHTTPServer):
    """Each write is first lost, and then made but never answered. Both times the operator dies."""

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), Relay)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(api.folder / "api.crt", api.folder / "api.key")
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.api, self.operator, self.is_armed = api, None, False
        self.lock, self.kills, self.tried = threading.Lock(), 0, 0
        # The method and path of each write that was made.
        self.writes = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """A killed operator breaks its connections."""


class Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.born = self.server.kills

    def forward(self, body, dry=False):
        path = self.path
        if dry and self.command == "DELETE":
            body = json.dumps(json.loads(body) | {"dryRun": ["All"]})
        elif dry:
            path += ("&" if "?" in path else "?") + "dryRun=All"
        headers = {
            name: value for name, value in self.headers.items() if name.lower() != "content-length"
        }
        self.upstream = self.server.api.connect()
        self.upstream.request(self.command, path, body, headers)
        return self.upstream.getresponse()

    def relay(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_write = self.command != "GET" and not any(it in self.path for it in READS)
        server.tried += is_write
        if server.is_armed and is_write:
            with server.lock:
                self.close_connection = True
                if self.born != server.kills:
                    return
                if self.forward(body, dry=True).status < 300:
                    if server.kills % 2 and self.forward(body).status < 300:
                        server.writes.append((self.command, self.path.split("?")[0]))
                    server.operator.kill()
                    server.kills += 1
                    server.operator.start()
                    return
                self.close_connection = False
        response = self.forward(body)
        self.send_response(response.status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with contextlib.closing(self.upstream):
            while chunk := response.read1():
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    def log_message(self, *_):
        pass
