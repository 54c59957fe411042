"""The outside world of the tests: a service in another process that counts what is done to it.

Nodes call `call`. It returns once the service has counted the call, unless the test holds that
name: then the call has happened but does not return, which is the moment to kill the worker.
"""

import json
import os
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _post(url, path, **body):
    request = urllib.request.Request(f"{url}/{path}", json.dumps(body).encode())
    with _DIRECT.open(request) as response:
        return json.load(response)


def call(name, key=None, **details):
    """Returns a receipt. A key that was seen before gets its first receipt, and does nothing."""
    answer = _post(os.environ["BANK"], "call", name=name, key=key, **details)
    if "error" in answer:
        raise ConnectionError(answer["error"])
    return answer["receipt"]


def calls(name=None):
    """Every call of that name that arrived. Those that took effect have `done` set."""
    return [c for c in _post(os.environ["BANK"], "calls") if name in (None, c["name"])]


class Bank:
    def __init__(self):
        self.process = subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE)
        self.url = f"http://127.0.0.1:{int(self.process.stdout.readline())}"

    calls = staticmethod(calls)

    def done(self, name=None):
        return [each for each in calls(name) if each["done"]]

    def names(self):
        return [each["name"] for each in self.done()]

    def hold(self, name):
        _post(self.url, "hold", name=name)

    def release(self, name):
        _post(self.url, "release", name=name)

    def fail(self, name, times=1_000_000):
        """The next calls of that name arrive, do nothing, and raise."""
        _post(self.url, "fail", name=name, times=times)

    def close(self):
        self.process.kill()
        self.process.communicate()


class _Handler(BaseHTTPRequestHandler):
    seen, held, failing = [], set(), defaultdict(int)
    changed = threading.Condition()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.changed:
            answer = json.dumps(getattr(self, f"on_{self.path[1:]}")(**body)).encode()
            self.changed.notify_all()
        try:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)
        except OSError:
            pass  # The caller was killed.

    def on_call(self, name, key, **details):
        failing = self.failing[name] > 0
        self.failing[name] -= failing
        twins = (c for c in self.seen if key and c["done"] and (c["name"], c["key"]) == (name, key))
        first = next(twins, None)
        receipt = first["receipt"] if first else f"receipt-{len(self.seen)}"
        done = not (first or failing)
        self.seen.append({"name": name, "key": key, "receipt": receipt, "done": done, **details})
        self.changed.wait_for(lambda: name not in self.held)
        return {"error": f"{name} is down"} if failing else {"receipt": receipt}

    def on_calls(self):
        return self.seen

    def on_hold(self, name):
        self.held.add(name)

    def on_release(self, name):
        self.held.discard(name)

    def on_fail(self, name, times):
        self.failing[name] = times

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


if __name__ == "__main__":
    server = _Server(("127.0.0.1", 0), _Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
