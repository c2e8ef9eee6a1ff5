"""An OpenID Connect provider on loopback, which checks the client secret, PKCE and each code."""

import base64
import hashlib
import json
import secrets
import threading
import time
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey

CLIENT_ID, CLIENT_SECRET = "console", "client-secret"


class OidcProvider(ThreadingHTTPServer):
    """`claims` override those of the next ID tokens, and `signing_key` signs them."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        # For a browser, localhost is another site than the console's 127.0.0.1.
        self.issuer = f"http://localhost:{self.server_port}"
        self.published_key = self.signing_key = generate_key("first")
        self.claims = {}
        self._requests_by_code = {}
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def authorize(self, url):
        """Return the callback URL for the authorization request `url`."""
        request, code = dict(parse_qsl(urlsplit(url).query)), secrets.token_hex()
        assert (request["client_id"], request["response_type"]) == (CLIENT_ID, "code")
        assert request["code_challenge_method"] == "S256"
        self._requests_by_code[code] = request
        return f"{request['redirect_uri']}?{urlencode({'code': code, 'state': request['state']})}"

    def issue_tokens(self, form, authorization_header):
        credentials = base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode()
        if authorization_header != f"Basic {credentials}":
            return {"error": "invalid_client"}
        request = self._requests_by_code.pop(form["code"], {})
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        if (challenge, form["redirect_uri"]) != (
            request.get("code_challenge"),
            request.get("redirect_uri"),
        ):
            return {"error": "invalid_grant"}
        now = int(time.time())
        claims = {"iss": self.issuer, "aud": CLIENT_ID, "iat": now, "exp": now + 60}
        claims |= {"sub": "user-1", "nonce": request["nonce"], "preferred_username": "ann"}
        claims |= {"roles": ["staff", "fraud"]} | self.claims
        header = {"alg": "RS256", "kid": self.signing_key.kid}
        id_token = jwt.encode(header, claims, self.signing_key)
        return {"access_token": "unused", "token_type": "Bearer", "id_token": id_token}


def generate_key(key_id):
    return RSAKey.generate_key(2048, {"kid": key_id})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider = self.server
        if self.path == "/.well-known/openid-configuration":
            paths = {
                "issuer": "",
                "authorization_endpoint": "/authorize",
                "token_endpoint": "/token",
                "jwks_uri": "/keys",
            }
            self.send_body(json.dumps({key: provider.issuer + path for key, path in paths.items()}))
        elif self.path == "/keys":
            self.send_body(json.dumps(KeySet([provider.published_key]).as_dict(private=False)))
        elif self.path.startswith("/authorize?"):
            link = f'<a href="{escape(provider.authorize(self.path))}">Continue</a>'
            self.send_body(link, content_type="text/html")
        else:
            self.send_error(404)

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        tokens = self.server.issue_tokens(form, self.headers["Authorization"])
        self.send_body(json.dumps(tokens), 400 if "error" in tokens else 200)

    def send_body(self, text, status=200, content_type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
