"""Lets HTTP requests that only read reach the network, and refuses all other traffic.

A socket may connect only while an HTTP client makes such a request. Each request is checked, also
on a connection that is already open.
"""

import errno
import http.client
import os
import re
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import create_string_buffer
from typing import Any

from wrapt import register_post_import_hook

from ampcheck.drivers.sandbox.redirection import real_files
from ampcheck.drivers.sandbox.refusing import Refused, Refuser
from ampcheck.drivers.sandbox.supervisor import READING_THREAD
from ampcheck.drivers.sandbox.system_calls import libc
from ampcheck.hooks.patching import Patches

_HUB_QUERY = re.compile(r"/api/(models|datasets|spaces)/[^?]+/paths-info/")
"""The Hugging Face Hub lists a repository's files in answer to a POST."""
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_PR_SET_NAME, _PR_GET_NAME = 15, 16
_is_reading = ContextVar("is_reading", default=False)


class Network:
    """Holds this process's sockets and HTTP clients to the policy."""

    def __init__(self, refuser: Refuser) -> None:
        self._refuser, self._policy = refuser, refuser.policy

    def install(self, patches: Patches) -> None:
        for name in "connect", "connect_ex":
            patches.wrap(socket.socket, name, self._connect)
        for name in "send", "sendall":
            patches.wrap(socket.socket, name, self._send)
        patches.wrap(http.client.HTTPConnection, "putrequest", self._begin_request)
        patches.wrap(http.client.HTTPConnection, "putheader", self._add_header)
        for name in "connect", "send":  # `send` connects by a subclass's own method.
            patches.wrap(http.client.HTTPConnection, name, _while_reading)

        def in_urllib3(module: Any) -> None:
            patches.wrap(module.HTTPConnectionPool, "urlopen", self._urllib3_request)

        def in_httpcore(module: Any) -> None:
            def request(original: Any, pool: Any, request: Any) -> Any:
                self._check_httpcore(module, request)
                return _while_reading(original, pool, request)

            async def async_request(original: Any, pool: Any, request: Any) -> Any:
                self._check_httpcore(module, request)
                with _reading():
                    return await original(pool, request)

            patches.wrap(module.ConnectionPool, "handle_request", request)
            patches.wrap(module.AsyncConnectionPool, "handle_async_request", async_request)

        def in_aiohttp(module: Any) -> None:
            patches.wrap(module.BaseConnector, "connect", self._aiohttp_request)

        register_post_import_hook(in_urllib3, "urllib3.connectionpool")
        register_post_import_hook(in_httpcore, "httpcore")  # httpx's
        register_post_import_hook(in_httpcore, "httpcore2")  # That of its fork, httpx2.
        register_post_import_hook(in_aiohttp, "aiohttp.connector")

    def check_address(self, sock: socket.socket, address: Any) -> None:
        """Refuses to connect or send to the address, unless it is the sandbox's own."""
        if address is None or (_is_reading.get() and sock.family in _INTERNET):
            return
        with real_files():
            if self._policy.is_network_open:
                return
            if sock.family in _INTERNET:
                place, is_allowed = "{}:{}".format(*address), self._is_own(sock, *address[:2])
            elif isinstance(address, tuple):
                place, is_allowed = str(address), sock.family == getattr(socket, "AF_NETLINK", None)
            else:
                name = os.fsdecode(address)
                name = name if name.startswith("\0") else os.path.realpath(name)
                place, is_allowed = name.replace("\0", "@"), self._policy.allows_unix_socket(name)
        if not is_allowed:
            self._refuse(f"connect to {place}")

    def _is_own(self, sock: socket.socket, host: str, port: int) -> bool:
        found = socket.getaddrinfo(host or "localhost", port, sock.family)
        return self._policy.is_own_port(str(found[0][4][0]), port)

    def _connect(self, original: Any, sock: socket.socket, address: Any) -> Any:
        # Connecting a UDP socket sends nothing, and is how code finds the machine's own address.
        if sock.family in _INTERNET and (_is_reading.get() or sock.type == socket.SOCK_DGRAM):
            with _reading(), self._known_to_the_supervisor():
                return original(sock, address)
        try:
            return original(sock, address)
        except Refused:
            if original.__name__ == "connect_ex":  # It reports errors by their numbers.
                return errno.ECONNREFUSED
            raise

    def _send(self, original: Any, sock: socket.socket, *args: Any) -> Any:
        if sock.family in _INTERNET and sock.type == socket.SOCK_DGRAM:
            self.check_address(sock, sock.getpeername())
        return original(sock, *args)

    @contextmanager
    def _known_to_the_supervisor(self) -> Iterator[None]:
        """Gives this thread the name by which the supervisor knows a read."""
        if sys.platform != "linux":
            yield
            return
        name = create_string_buffer(16)
        libc().prctl(_PR_GET_NAME, name, 0, 0, 0)
        libc().prctl(_PR_SET_NAME, READING_THREAD, 0, 0, 0)
        try:
            yield
        finally:
            libc().prctl(_PR_SET_NAME, name, 0, 0, 0)

    def _check_request(self, method: str, host: str, path: str, headers: Iterable[str]) -> None:
        """The message leaves out the path, since a webhook's holds its secret."""
        method = method.upper()
        is_read = method in ("GET", "HEAD") or (method == "POST" and _HUB_QUERY.search(path))
        if self._policy.is_network_open:
            return
        if not is_read:
            self._refuse(f"send a {method} request to {host}")
        if "upgrade" in map(str.lower, headers):
            self._refuse(f"open a WebSocket to {host}")

    def _refuse(self, action: str) -> None:
        self._refuser.refuse("late" if self._policy.network else "network", action)

    def _begin_request(
        self, original: Any, connection: Any, method: str, url: str, *args: Any, **kwargs: Any
    ) -> None:
        self._check_request(method, connection.host, url, ())
        original(connection, method, url, *args, **kwargs)

    def _add_header(self, original: Any, connection: Any, header: Any, *values: Any) -> None:
        self._check_request("GET", connection.host, "", [os.fsdecode(header)])
        original(connection, header, *values)

    def _urllib3_request(
        self, original: Any, pool: Any, method: str, url: str, *args: Any, **kwargs: Any
    ) -> Any:
        """urllib3 connects for HTTPS before it tells `http.client` of the request."""
        self._check_request(method, pool.host, url, ())
        return _while_reading(original, pool, method, url, *args, **kwargs)

    def _check_httpcore(self, httpcore: Any, request: Any) -> None:
        method, host, path = map(
            os.fsdecode, (request.method, request.url.host, request.url.target)
        )
        try:
            self._check_request(method, host, path, [os.fsdecode(n) for n, _ in request.headers])
        except Refused as error:  # Callers expect the library's own error.
            raise httpcore.ConnectError(str(error)) from error

    async def _aiohttp_request(
        self, original: Any, connector: Any, req: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._check_request(req.method, req.url.host, req.url.path, req.headers)
        with _reading():
            return await original(connector, req, *args, **kwargs)


@contextmanager
def _reading() -> Iterator[None]:
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)


def _while_reading(original: Any, *args: Any, **kwargs: Any) -> Any:
    with _reading():
        return original(*args, **kwargs)
