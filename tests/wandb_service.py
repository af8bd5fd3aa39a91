"""A stand-in for W&B's service on loopback: just enough for the real client to log, resume and save a workspace."""

import gzip
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refuses = False
        self.requests, self.history, self.views = [], [], []

    def answer(self, path, body):
        if path.endswith("file_stream"):
            self.history += body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            return {}
        return {"data": self.graphql(re.search(r"(query|mutation)\s+(\w+)", body["query"])[2], body.get("variables"))}

    def graphql(self, operation, variables):
        match operation:
            case "Viewer":
                return {"viewer": {"id": "u", "entity": "team", "username": "u", "flags": "{}", "teams": {"edges": []}}}
            case "RunResumeStatus" if self.history:
                lines = {"historyLineCount": len(self.history), "eventsLineCount": 0, "logLineCount": 0}
                tails = {"historyTail": json.dumps(self.history[-1:]), "eventsTail": "[]"}
                state = {"summaryMetrics": self.history[-1], "config": "{}", "wandbConfig": '{"t": 1}'}
                return {"model": {"bucket": {"id": "r", "name": variables["name"], **lines, **tails, **state}}}
            case "UpsertBucket":
                project = {"name": "tests", "entity": {"name": "team"}}
                return {"upsertBucket": {"bucket": {"id": "r", "name": variables["name"], "project": project}}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": self.url} for name in variables["files"]]
                return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":
                return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
            case "UpsertView2":
                self.views.append(variables)
                return {"upsertView": {"view": {"id": "v", "name": variables["name"], "updatedAt": "2026-01-01"}}}
        return {}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        self.server.requests.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.refuses or self.command not in ("POST", "PUT"):
            return self.send_error(401)
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        reply = json.dumps(self.server.answer(self.path, json.loads(body)) if self.command == "POST" else {}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_CONNECT = respond

    def log_message(self, *_):
        pass
