"""Servers that can be reached in only one way, so that a test cannot pass over plain TCP."""

import subprocess
from urllib.parse import quote

from .redis_server import RedisServer


class TlsRedisServer(RedisServer):
    """Has a self-signed `certificate`, which `url` tells the client to trust."""

    @property
    def certificate(self):
        return self.directory / "certificate.pem"

    @property
    def url(self):
        return f"rediss://{self.address}/0?ssl_ca_certs={quote(str(self.certificate))}"

    def start(self):
        if not self.certificate.exists():
            command = (
                "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
                f" -pkeyopt ec_param_enc:named_curve -subj /CN=redis -addext subjectAltName=IP:{self.host}"
                f" -keyout key.pem -out {self.certificate.name}"
            )
            subprocess.run(command.split(), cwd=self.directory, check=True, capture_output=True)
        super().start()

    def _config(self):
        return [
            *super()._config(),
            "port 0",
            f"tls-port {self.port}",
            f"tls-cert-file {self.certificate.name}",
            "tls-key-file key.pem",
            "tls-auth-clients no",
        ]

    def client_options(self):
        return {**super().client_options(), "ssl": True, "ssl_ca_certs": str(self.certificate)}


class AclRedisServer(RedisServer):
    """`url` signs in as a user limited by `rules`, and `client` as an administrator."""

    username = "app"
    password = "s3cret/p@ss"  # Needs escaping in a URL.

    def __init__(self, *extra_config, rules="~* &* +@all -@admin"):
        super().__init__(
            "user default off",
            "user admin on >admin ~* &* +@all",
            f"user {self.username} on >{self.password} {rules}",
            *extra_config,
        )

    @property
    def url(self):
        return f"redis://{self.username}:{quote(self.password, safe='')}@{self.address}/0"

    def client_options(self):
        return {**super().client_options(), "username": "admin", "password": "admin"}


class UnixRedisServer(RedisServer):
    @property
    def socket_path(self):
        return self.directory / "redis.sock"

    @property
    def url(self):
        return f"unix://{quote(str(self.socket_path))}"

    def _config(self):
        return [*super()._config(), "port 0", f"unixsocket {self.socket_path.name}"]

    def client_options(self):
        return {"unix_socket_path": str(self.socket_path)}
