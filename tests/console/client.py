"""Minimal HTTP clients for the console, which do not follow redirects."""

from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.cookies import SimpleCookie
from urllib.parse import urlencode, urlsplit


@dataclass
class ConsoleClient:
    url: str

    def get(self, path, headers=None, **query):
        target = f"{path}?{urlencode(query)}" if query else path
        return self.send_request("GET", target, None, headers)

    def post(self, path, headers=None, **form):
        headers = {"Content-Type": "application/x-www-form-urlencoded"} | (headers or {})
        return self.send_request("POST", path, urlencode(form, doseq=True), headers)

    def send_request(self, method, path, body, headers):
        connection = HTTPConnection(urlsplit(self.url).netloc)
        connection.request(method, path, body, headers or {})
        with connection.getresponse() as response:
            response.text = response.read().decode()
        connection.close()
        return response


@dataclass
class CookieClient(ConsoleClient):
    """Clients that share `cookies` act as one browser, whose cookies do not depend on the port."""

    cookies: dict = field(default_factory=dict)

    def send_request(self, method, path, body, headers):
        cookie_header = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        response = super().send_request(
            method, path, body, {"Cookie": cookie_header} | (headers or {})
        )
        for header in response.headers.get_all("Set-Cookie", []):
            ((name, cookie),) = SimpleCookie(header).items()
            self.cookies[name] = cookie.value
            if cookie["max-age"] == "0":
                del self.cookies[name]
        return response
