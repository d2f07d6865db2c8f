"""A Hugging Face hub on loopback, with one repository to fetch, a model or a dataset, or taking uploads."""

import base64
import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from types import SimpleNamespace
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
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class UploadHandler(Handler):
    """The hub's side of `create_repo` and `create_commit`, with Git LFS for weights. Its user is `ann`."""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        name = path.removeprefix("/api/models/")
        if self.is_refused(path):
            return None
        if path == "/api/whoami-v2":
            return self.send_json({"name": "ann"})
        if name not in hub.repositories:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = [{"rfilename": each} for each in hub.repositories[name].files]
        return self.send_json({"id": name, "private": hub.repositories[name].private, "siblings": files})

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.is_refused(self.path):
            self.server.blobs[hashlib.sha256(body).hexdigest()] = body
            self.send_json({})

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.is_refused(path):
            return None
        if "/commit/" in path:
            return self.commit(path.removeprefix("/api/models/").partition("/commit/")[0], body)
        asked = json.loads(body)
        if path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.repositories else 200
            private = asked.get("private") or asked.get("visibility") == "private"
            hub.repositories.setdefault(name, SimpleNamespace(private=private, files={}))
            return self.send_json({"url": f"{hub.url}/{name}"}, status)
        if "/preupload/" in path:
            for file in asked["files"]:
                file["uploadMode"] = "lfs" if file["path"].endswith(".safetensors") else "regular"
                file["shouldIgnore"] = False
        elif path.endswith("/objects/batch"):
            for blob in asked["objects"]:
                if blob["oid"] not in hub.blobs:
                    blob["actions"] = {"upload": {"href": f"{hub.url}/blobs?signature=signed"}}
        return self.send_json(asked)

    def commit(self, name, body):
        hub, files = self.server, self.server.repositories[name].files
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = hub.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        self.send_json({"commitUrl": f"{hub.url}/{name}/commit/{'b' * 40}", "commitOid": "b" * 40})

    def is_refused(self, path):
        """A refusal quotes the request's token, as a careless server might."""
        self.server.requests.append(path)
        for part, status in self.server.failures.items():
            if part in path:
                if status is not None:
                    self.send_json({"error": f"Not with {self.headers['Authorization']}"}, status)
                return True
        return False

    def send_json(self, value, status=200):
        self.answer(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


@contextmanager
def receiving():
    """A hub that takes uploads. `failures` maps a part of a request's path to a status, or to None for a hang-up."""
    with _running(UploadHandler) as hub:
        hub.repositories, hub.blobs, hub.failures, hub.requests = {}, {}, {}, []
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        yield hub


@contextmanager
def serving(files):
    """The last of `commits` is the main branch, and `refs` names others. The next `refusals` requests get 429."""
    with _running(Handler) as hub:
        hub.commits, hub.requests, hub.refusals = {"a" * 40: files}, [], 0
        hub.refusal_headers = {"Retry-After": "0"}
        hub.refs = {}
        yield hub


@contextmanager
def _running(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
