"""The socket, the two threads, and the end of both."""

import ipaddress
import socket
import threading

import uvicorn

from . import bodies
from .app import create_app
from .service import Service

_LAST_REPLIES_SECONDS = 10  # after the device has failed


def bind(host: str, port: int) -> socket.socket:
    """Takes the port, and does not listen yet: clients are refused until the model has loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a client that has stopped reading
            bound.setsockopt(protocol, socket.TCP_USER_TIMEOUT, 1000 * bodies.SILENCE_SECONDS)
        bound.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


class Server:
    def __init__(self, service: Service, bound: socket.socket) -> None:
        options = {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
        app = create_app(service, is_loopback(bound))
        # Longer than clients keep an idle connection, or they may send on one that is closing.
        config = uvicorn.Config(app, timeout_keep_alive=75, **options)  # type: ignore[arg-type]
        self._http = uvicorn.Server(config)
        self._worker = service.worker
        self._socket = bound
        bound.listen(config.backlog)
        host, port = bound.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Serves until `stop`.

        HTTP gets a new thread, and the model stays on the one that loaded it.

        Another would get a second team of OpenMP threads. With more of those than cores, they
        sleep between kernels, and do not spin.
        """
        (http := threading.Thread(target=self._answer, name="http", daemon=True)).start()
        self._worker.run()
        if self._worker.failure:
            self.stop()
            http.join(_LAST_REPLIES_SECONDS)
            raise OSError(self._worker.failure)
        if not self._http.should_exit:
            raise OSError("the HTTP server has failed")

    def stop(self) -> None:
        """Closes the socket. `run` returns when the requests already received are answered."""
        self._http.should_exit = True

    def _answer(self) -> None:
        try:
            self._http.run([self._socket])
        finally:
            self._worker.stop()
