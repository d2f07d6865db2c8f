"""A Hugging Face hub on loopback, with one repository: a model or a dataset."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.refusals:
            hub.refusals -= 1
            return self.answer(429, b"", hub.refusal_headers)
        for name, commit in hub.refs.items():
            path = re.sub(rf"/(revision|tree|resolve)/{re.escape(name)}(?=/|$)", rf"/\1/{commit}", path)
        if re.search(r"/revision/(?!main$|[0-9a-f]{40}$)", path):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit = next((each for each in hub.commits if each in path), list(hub.commits)[-1])
        files = hub.commits[commit]
        if "/tree/" in path and not re.search(r"/tree/\w+/?$", path):
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for name, x in files.items()
            ]
            return self.answer(200, json.dumps(listing).encode())
        if path.startswith("/api/"):
            info = {"id": "some/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode())
        if (content := files.get(re.sub(r".*?/resolve/\w+/", "", path))) is None:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(files):
    """The last of `commits` is the main branch, and `refs` names others. The next `refusals` requests get 429."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commits, hub.requests, hub.refusals = {"a" * 40: files}, [], 0
        hub.refusal_headers = {"Retry-After": "0"}
        hub.refs = {}
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
