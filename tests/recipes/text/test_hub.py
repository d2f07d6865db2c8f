import http.server
import os
import socket
import subprocess
import sys
import threading

import pytest

from gacc.recipes import hub
from tests.recipes.text.corpora import saved

_SCRIPT = """
import sys
from gacc.launcher.errors import InputError
from gacc.recipes.hub import fetch
for name in sys.argv[1:]:
    try:
        print(sorted(file.name for file in fetch(name, ["config.json"], "model.pretrained").iterdir()))
    except InputError as error:
        print(error)
"""


def fetch(home, port, *names):
    """In a new process, since the client reads its settings on import. With a port, the hub is there."""
    env = os.environ | {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "no_proxy": "127.0.0.1"}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}"} if port else {}
    return subprocess.check_output([sys.executable, "-c", _SCRIPT, *names], env=env, text=True).splitlines()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def empty_hub():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port, requests
        server.shutdown()


def test_a_local_folder_is_used_as_it_is(tmp_path):
    assert hub.fetch(str(tmp_path), ["*.json"], "key") == tmp_path


def test_with_no_hub_the_cache_serves_or_a_message_says_how_to_use_a_folder(tmp_path, closed_port):
    saved(tmp_path, "hub/models--some--cached/refs/main", "a" * 40)
    saved(tmp_path, f"hub/models--some--cached/snapshots/{'a' * 40}/config.json", "{}")
    cached, missing = fetch(tmp_path, closed_port, "some/cached", "some/other")
    assert cached == "['config.json']"
    assert "model.pretrained=some/other" in missing and "set model.pretrained=FOLDER" in missing


def test_an_unknown_name(tmp_path, empty_hub):
    assert "the hub does not have it" in fetch(tmp_path, empty_hub[0], "some/typo")[0]


@pytest.mark.slow
def test_files_that_were_fetched_once_need_no_request(tmp_path, empty_hub):
    port, requests = empty_hub
    name = "distilbert/distilgpt2"
    assert fetch(tmp_path, None, name) == fetch(tmp_path, port, name) == ["['config.json']"]
    assert not requests
