"""Serves the README's app with uvicorn, and uses it. `scripts/test-wheel` runs it."""

import re
import socket
import threading
from http.client import HTTPConnection
from pathlib import Path

import uvicorn


def ask(port, method, path, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(method, path, body)
    response = connection.getresponse()
    answer = response.status, response.getheader("cache-status", "").endswith("hit"), response.read()
    connection.close()
    return answer


def main():
    readme, module = (Path(__file__).parent.parent / "README.md").read_text(), {"__name__": "app"}
    exec(re.search(r"(?ms)^```python\n(.*?)^```", readme)[1], module)
    server = uvicorn.Server(uvicorn.Config(module["app"], lifespan="on", log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            assert ask(port, "GET", "/products/1") == (200, False, b'{"name":"Kettle"}')
            assert ask(port, "GET", "/products/1") == (200, True, b'{"name":"Kettle"}')
            assert ask(port, "GET", "/products/2") == (404, False, b"null")
            assert ask(port, "PUT", "/products/2", '{"name":"Teapot"}')[0] == 200
            assert ask(port, "GET", "/products/2") == (200, False, b'{"name":"Teapot"}')
        finally:
            server.should_exit = True
            thread.join()
    print("The README's app works.")


if __name__ == "__main__":
    main()
