"""The endpoints of the Hugging Face Hub that a push and a pull use, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """One repository, user/agent. `commits` maps each id to its files, oldest first."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.downloads = f"http://127.0.0.1:{self.server_port}", []
        self.private = None  # Until the repository exists.
        self.commits = {"0" * 40: {".gitattributes": b""}}

    @property
    def head(self):
        return list(self.commits)[-1]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_body(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        files = hub.commits[hub.head]
        if path in ("/api/models/user/agent", "/api/models/user/agent/revision/main"):
            return self.send_body({"id": "user/agent", "sha": hub.head, "private": hub.private})
        if path.startswith("/api/models/user/agent/tree/main"):
            return self.send_body([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files])
        match = re.fullmatch(r"/user/agent/resolve/(\w+)/(.+)", path)
        commit = match and match[1].replace("main", hub.head)
        if not match or match[2] not in hub.commits.get(commit, {}):
            return self.send_body({"error": "not found"}, 404, **({"X_Error_Code": "EntryNotFound"} if match else {}))
        hub.downloads.append(match[2])
        content = hub.commits[commit][match[2]]
        return self.send_body(content, ETag=hashlib.sha1(content).hexdigest(), X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            if hub.private is not None:
                return self.send_body({"error": "already exists", "url": f"{hub.url}/user/agent"}, 409)
            request = json.loads(body)
            hub.private = request.get("private") or request.get("visibility") == "private"
            return self.send_body({"url": f"{hub.url}/user/agent"})
        if path == "/api/validate-yaml":
            return self.send_body({})
        if path.endswith("/preupload/main"):
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send_body({"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        files, commit = dict(hub.commits[hub.head]), hashlib.sha1(body).hexdigest()
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "header" and line["value"].get("parentCommit", hub.head) != hub.head:
                return self.send_body({"error": "the branch has moved"}, 412)
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        hub.commits[commit] = files
        return self.send_body({"commitOid": commit, "commitUrl": f"{hub.url}/user/agent/commit/{commit}"})
