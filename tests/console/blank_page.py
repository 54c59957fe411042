"""A blank page that can load the console's files, under the console's own policy."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import perdure.api
from perdure.api.middleware import _POLICY

FOLDERS = Path(perdure.api.__file__).parent / "console", Path(__file__).parent
TYPES = {".js": "text/javascript", ".css": "text/css"}
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Test</title>
<link rel="stylesheet" href="base.css">
<link rel="stylesheet" href="controls.css">
"""


@contextmanager
def blank_page(markup):
    """Gives its address."""

    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            name = Path(self.path).name
            file = next((each / name for each in FOLDERS if (each / name).is_file()), None)
            self.send_response(200)
            self.send_header("Content-Type", TYPES.get(Path(name).suffix, "text/html"))
            self.send_header("Content-Security-Policy", _POLICY)
            self.end_headers()
            self.wfile.write(file.read_bytes() if file else (HEAD + markup).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
