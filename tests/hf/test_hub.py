"""Hub loads on two ranks, against a mock hub on loopback."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from transformers import GenerationConfig

import shardq
from tests.hf import ranks, tiny

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves two commits of any repository. That of "me/pushed" moves on after one request."""

    def do_GET(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.requests[token] += 1
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        if repository == "me/private" and token != "secret":
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        moved = repository != "me/pushed" or self.server.requests[token] > 1
        commit = {"main": NEW if moved else OLD, "v1": OLD}.get(revision, revision)
        if commit not in (OLD, NEW):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        file = self.server.folder / commit / name
        if not file.is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = file.read_bytes()
        self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    path = tmp_path_factory.mktemp("hub")
    in_shards = {"save_options": {"max_shard_size": "150KB"}}
    for top_k, commit in enumerate((OLD, NEW), 1):
        tiny.save(path / commit, initializer_range=0.02 * top_k, **in_shards)
        GenerationConfig(do_sample=True, top_k=top_k).save_pretrained(path / commit)
    tiny.save(path / NEW / "inner", "qwen2")
    # A load's token tells the server whose requests it is counting.
    loads = {
        "cold": {"name": "me/model"},
        "warm": {"name": "me/model"},
        "offline": {"name": "me/model", "local_files_only": True},
        "uncached": {"name": "me/other", "local_files_only": True},
        "pushed": {"name": "me/pushed"},
        "tag": {"name": "me/model", "revision": "v1"},
        "typo": {"name": "me/model", "revision": "v9"},
        "inner": {"name": "me/model", "subfolder": "inner", "cache_dir": str(path / "cache")},
        "secret": {"name": "me/private"},
        "wrong": {"name": "me/private", "cache_dir": str(path / "empty")},
        "weights": {"name": "me/model", "revision": "v1", "into": str(path / OLD)},
    }
    loads = {label: {**options, "token": label} for label, options in loads.items()}
    (path / "loads.json").write_text(json.dumps(loads))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = path, Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HOME": str(path / "home"), "HF_HUB_CACHE": str(path / "home" / "hub")}
        variables |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        codes = ranks.finish(ranks.start(2, "hub_job.py", path, **variables))
        server.shutdown()
    assert codes == [0, 0]
    results = [torch.load(path / f"rank{rank}.pt") for rank in range(2)]
    return SimpleNamespace(path=path, requests=server.requests, results=results)


def assert_loaded(job, label, folder):
    expected = tiny.contents(shardq.from_pretrained(job.path / folder))
    for results in job.results:
        assert "error" not in results[label], results[label]["error"]
        torch.testing.assert_close(results[label]["contents"], expected, rtol=0, atol=0)


@pytest.mark.slow_on_cpu
def test_a_cached_model_costs_each_rank_one_request(job):
    assert len(list((job.path / NEW).glob("*.safetensors"))) > 2
    for label in ("cold", "warm", "offline"):
        assert_loaded(job, label, NEW)
    assert job.results[0]["warm"]["name"] == "me/model"
    assert (job.requests["warm"], job.requests["offline"], job.requests["uncached"]) == (2, 0, 0)


@pytest.mark.slow_on_cpu
def test_a_push_during_the_load_does_not_mix_commits(job):
    (top_k,) = {results["pushed"]["top_k"] for results in job.results}
    assert_loaded(job, "pushed", OLD if top_k == 1 else NEW)


@pytest.mark.slow_on_cpu
def test_transformers_keywords(job):
    assert_loaded(job, "tag", OLD)
    assert_loaded(job, "weights", OLD)
    assert_loaded(job, "secret", NEW)
    assert_loaded(job, "inner", f"{NEW}/inner")
    assert list((job.path / "cache").glob(f"*/snapshots/{NEW}/inner/model.safetensors"))


@pytest.mark.slow_on_cpu
def test_errors_reach_every_rank(job):
    for results in job.results:
        assert "v9" in results["typo"]["error"]
        assert "token" in results["wrong"]["error"]
        assert "cached" in results["uncached"]["error"]


def test_a_subfolder_of_a_folder(tmp_path, saved):
    tiny.save(tmp_path / "inner")
    model = shardq.from_pretrained(tmp_path, subfolder="inner")
    tiny.assert_same(model, shardq.from_pretrained(saved()))
    with pytest.raises(FileExistsError, match="was loaded"):
        shardq.export(model, tmp_path / "inner", "merged")
    with pytest.raises(FileNotFoundError, match="typo"):
        shardq.from_pretrained(tmp_path, subfolder="typo")
