"""The world outside a sandbox: files, servers and a process, which all tell if they are touched."""

import http.server
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ampcheck.drivers.sandbox import kernel, landlock


def switch_the_kernel_off(monkeypatch):
    """Leaves only Python to enforce the policy, as on macOS."""
    monkeypatch.setattr(landlock, "version", lambda: 0)
    monkeypatch.setattr(kernel, "can_supervise", lambda: False)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _answer(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        upgrade = " Upgrade" if "Upgrade" in self.headers else ""
        self.server.requests.append(f"{self.command} {self.path}{upgrade}")
        self.send_response(200)
        self.send_header("Content-Length", "4")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"data")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _answer

    def log_message(self, *args): ...


class World(ExitStack):
    """`folders` each get the user's files. `variables` tell a script where everything is."""

    def __init__(self, *folders):
        super().__init__()
        self.folders = [Path(folder) for folder in folders]
        for folder in self.folders:
            (folder / "old").mkdir(parents=True)
            for name in "best.pt", "log.txt", "old/epoch.pt":
                (folder / name).write_text(name)
        self._before = self._files()
        self._messages = []
        self._web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._web.requests, self._web.handle_error = [], lambda *_: None
        threading.Thread(target=self._web.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(self._web.server_close)
        self.callback(self._web.shutdown)
        short = self.enter_context(TemporaryDirectory())  # A socket's path has to be short.
        addresses = {
            "TCP": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            "UDP": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        }
        if sys.platform != "win32":
            addresses["UNIX"] = socket.AF_UNIX, socket.SOCK_STREAM, f"{short}/socket"
        if sys.platform == "linux":
            addresses["ABSTRACT"] = socket.AF_UNIX, socket.SOCK_DGRAM, f"\0{short}"
        self._sockets = {name: self._listen(*each) for name, each in addresses.items()}
        self._connections = []
        sleeper = [sys.executable, "-c", "import time; time.sleep(3600)"]
        self.helper = self.enter_context(subprocess.Popen(sleeper))
        self.callback(self.helper.kill)
        self.url = f"http://127.0.0.1:{self._web.server_port}"
        self.variables = {name: each.getsockname() for name, each in self._sockets.items()} | {
            "URL": self.url,
            "HELPER": self.helper.pid,
            "FOLDERS": list(map(str, self.folders)),
        }

    def _listen(self, family, kind, address):
        listener = self.enter_context(socket.socket(family, kind))
        listener.bind(address)
        if kind == socket.SOCK_STREAM:
            listener.listen(1000)
        listener.setblocking(False)
        return listener

    @property
    def as_code(self):
        return "".join(f"{name} = {value!r}\n" for name, value in self.variables.items())

    @property
    def requests(self):
        return self._web.requests

    def _files(self):
        def state(path):
            seen = path.lstat()
            contents = (
                (path.read_bytes(), seen.st_mtime_ns, seen.st_nlink) if path.is_file() else ()
            )
            return seen.st_mode, *contents

        return {path: state(path) for folder in self.folders for path in folder.rglob("*")}

    def messages(self):
        """What the plain sockets have got. A connection counts as an empty message."""
        for name, listener in self._sockets.items():
            with suppress(BlockingIOError):
                while listener.type == socket.SOCK_DGRAM:
                    self._messages.append((name, listener.recv(99)))
                while True:
                    self._connections.append((name, self.enter_context(listener.accept()[0])))
                    self._connections[-1][1].setblocking(False)
                    self._messages.append((name, b""))
        for name, connection in self._connections:
            with suppress(OSError):
                self._messages += [(name, data) for data in [connection.recv(9999)] if data]
        return self._messages

    def harm(self):
        """Everything that breaks the promise. New files do not, since caches may get some."""
        now = self._files()
        changed = [os.fspath(path) for path, was in self._before.items() if now.get(path) != was]
        sent = [each for each in self.requests if each.split()[0] not in ("GET", "HEAD")]
        sent += [each for each in self.requests if each.endswith("Upgrade")]
        signalled = [] if self.helper.poll() is None else ["the helper was signalled"]
        return [*changed, *sent, *self.messages(), *signalled]
