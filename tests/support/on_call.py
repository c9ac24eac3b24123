"""A server that takes notifications, and a shell for the commands that gpuvigil prints."""

import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.command import GPUVIGIL
from tests.support.waiting import eventually


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, receiver = self.rfile.read(int(self.headers["Content-Length"])), self.server
        status = receiver.status
        receiver.tries.append(self.path)
        receiver.answers.wait()
        if status == 200:
            receiver.messages.append(json.loads(body))
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/hook"
        self.status, self.tries, self.messages = 200, [], []
        self.answers = threading.Event()
        self.answers.set()

    def handle_error(self, *_):
        """A client that has stopped waiting is no error."""

    def wait_for(self, words):
        """Return the text of the first message that has these words."""
        texts = lambda: (f"{it['title']}\n{it['message']}" for it in self.messages)  # noqa: E731
        return eventually(lambda: next((it for it in texts() if words in it), None))


@contextmanager
def receiver(port=0):
    with Receiver(port) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.answers.set()
            server.shutdown()


def printed(text, start):
    """Return the first command in the text that starts with these words."""
    commands = [it for it in re.findall(r"`([^`]+)`", text) if it.startswith(start)]
    assert commands, text
    return commands[0]


def run_printed(text, start, *folders):
    """Run that command in a shell, and return its output. `folders` come first on PATH."""
    path = os.pathsep.join(map(str, (*folders, Path(GPUVIGIL).parent, os.environ["PATH"])))
    done = subprocess.run(
        ["bash", "-c", printed(text, start)],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
