"""An OIDC issuer on loopback. It signs in whoever asks as carol, and checks PKCE."""

import base64
import hashlib
import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa


def new_key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"PERDURE_OIDC_ISSUER": self.url, "PERDURE_OIDC_AUDIENCE": "perdure"}
        self.key, self.key_id = new_key(), "first"
        self.codes, self.key_requests, self.down = {}, 0, False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def token(self, *, key=None, key_id=None, algorithm="RS256", **claims):
        usual = {"iss": self.url, "aud": "perdure", "sub": "carol", "exp": time.time() + 600}
        claims = {k: v for k, v in (usual | {"roles": ["perdure:approve"]} | claims).items() if v}
        key = None if algorithm == "none" else key or self.key
        return jwt.encode(claims, key, algorithm, {"kid": key_id or self.key_id})

    def bearer(self, **claims):
        return {"Authorization": f"Bearer {self.token(**claims)}"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer, url = self.server, urlsplit(self.path)
        if issuer.down:
            self._answer({}, 503)
        elif url.path == "/.well-known/openid-configuration":
            names = {
                "jwks_uri": "keys",
                "authorization_endpoint": "auth",
                "token_endpoint": "token",
            }
            self._answer(
                {"issuer": issuer.url} | {k: f"{issuer.url}/{v}" for k, v in names.items()}
            )
        elif url.path == "/keys":
            issuer.key_requests += 1
            key = jwt.algorithms.RSAAlgorithm.to_jwk(issuer.key.public_key(), as_dict=True)
            self._answer({"keys": [key | {"kid": issuer.key_id}]})
        elif url.path == "/auth":
            asked, code = dict(parse_qsl(url.query)), uuid.uuid4().hex
            issuer.codes[code] = asked["code_challenge"], asked["redirect_uri"]
            back = urlencode({"code": code, "state": asked["state"]})
            self._answer({}, 302, Location=f"{asked['redirect_uri']}?{back}")
        else:
            self._answer({}, 404)

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        hashed = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        proof = base64.urlsafe_b64encode(hashed).decode().rstrip("="), form.get("redirect_uri")
        if self.server.codes.pop(form.get("code"), None) == proof:
            self._answer({"access_token": "opaque", "id_token": self.server.token()})
        else:
            self._answer({"error": "invalid_grant"}, 400)

    def _answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
