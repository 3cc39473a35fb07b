"""Hub names, against a small stand-in for the Hub on a local port."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants
from safetensors.numpy import save

import mojax
from mojax.models.checkpoint import load, resolve
from tests import fixtures
from tests.models.helpers import assert_same_weights, shared_model, tensors_of, write_config

NAME, COMMIT = "tiny/moe", "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        commit = self.server.commit
        self.server.paths.append(path)
        if self.server.failure:
            self.reply(*self.server.failure)
        elif NAME not in path:
            self.reply(404, "RepoNotFound")
        elif path.endswith(self.server.lost):
            self.reply(404, "EntryNotFound")
        elif "/resolve/" in path:
            self.reply(200, body=files[path.partition(f"{commit}/")[2]])
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for n, x in files.items()
            ]
            self.reply(200, body=json.dumps(tree).encode())
        elif path.endswith((NAME, "/main", "/v1", commit)):
            self.reply(200, body=json.dumps({"id": NAME, "sha": commit}).encode())
        else:
            self.reply(404, "RevisionNotFound")

    do_HEAD = do_GET

    def reply(self, status, error="", body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {f.name: f.read_bytes() for f in fixtures.checkpoint("qwen3_moe").iterdir()}
        server.files |= dict.fromkeys(["tokenizer.json", "consolidated.safetensors"], b"{}")
        server.failure, server.lost, server.commit, server.paths = None, (), COMMIT, []
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        settings = {
            "ENDPOINT": (endpoint := f"http://127.0.0.1:{server.server_port}"),
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def names(folder):
    return {file.name for file in folder.iterdir()}


def test_only_what_is_needed_is_downloaded(hub, capsys):
    assert names(resolve(NAME, weights=False)) == {n for n in hub.files if n.endswith(".json")}
    calls = []
    folder = resolve(NAME, progress=lambda *counts: calls.append(counts))
    assert names(folder) == hub.files.keys() - {"consolidated.safetensors"}
    total = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    assert max(calls) == (total, total)
    assert capsys.readouterr().err == ""


def test_a_model_with_overrides_goes_to_download_dir_and_is_found_there(hub, tmp_path):
    options = {"download_dir": tmp_path / "own", "hf_overrides": {"rms_norm_eps": 0.25}}
    online = mojax.load(NAME, **options)
    hub.failure = (503,)
    assert_same_weights(mojax.load(NAME, **options), online)
    assert online.config.norm_eps == 0.25 and not (tmp_path / "cache").exists()


def test_a_shard_of_skipped_tensors_is_not_downloaded(hub):
    hub.files = {f.name: f.read_bytes() for f in fixtures.checkpoint("qwen3_next").iterdir()}
    places = dict.fromkeys(tensors_of("qwen3_next"), "model.safetensors")
    index = {"weight_map": places | {"mtp.fc.weight": "mtp.safetensors"}}
    hub.files |= {
        "model.safetensors.index.json": json.dumps(index).encode(),
        "mtp.safetensors": b"0",
    }
    assert names(resolve(NAME)) == hub.files.keys() - {"mtp.safetensors"}


def test_a_cached_model_loads_without_the_hub(hub, monkeypatch):
    downloaded = []
    load(NAME, download_progress=lambda done, total: downloaded.append(done))
    assert max(downloaded) == sum(len(hub.files[n]) for n in hub.files if n.startswith("model-"))
    hub.failure = (503,)
    assert_same_weights(load(NAME), shared_model("qwen3_moe"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(load(NAME), shared_model("qwen3_moe"))


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_cache_without_listings_does_not_wait_for_the_hub(hub, tmp_path, revision):
    folder = resolve(NAME, revision=revision)
    [listings] = tmp_path.rglob("trees")  # older releases of huggingface_hub kept none
    shutil.rmtree(listings)
    hub.failure, hub.paths = (503,), []
    assert resolve(NAME, revision=revision) == folder
    assert len(hub.paths) == 1


def offline(function, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        return function(NAME, **options)


def test_a_model_that_was_cached_without_added_tokens_loads_offline(hub):
    hub.files["added_tokens.json"] = b'{"<a>": 5}'
    path = resolve(NAME) / "added_tokens.json"
    path.resolve().unlink()
    path.unlink(missing_ok=True)
    assert_same_weights(offline(load), shared_model("qwen3_moe"))
    assert "added_tokens.json" in names(resolve(NAME))


SHARD = "model-00002-of-00003.safetensors"


@pytest.mark.parametrize("revision", [None, "v1"])
def test_a_newer_commit_takes_the_place_of_a_cached_model_only_once_it_has_loaded(hub, revision):
    old, files = resolve(NAME, revision=revision), dict(hub.files)
    hub.commit = "d" * 40
    assert resolve(NAME, revision=revision, weights=False).name == hub.commit
    assert offline(resolve, revision=revision) == old
    for digit, changes, lost, error in [
        ("1", {"config.json": b'{"model_type": "gpt2"}'}, (), ValueError),
        ("2", {SHARD: b"not yet sent"}, (SHARD,), OSError),
        ("3", {SHARD: files[SHARD][:-1]}, (), ValueError),
    ]:
        hub.commit, hub.files, hub.lost = digit * 40, files | changes, lost
        for attempt in (load, resolve):
            with pytest.raises(error):
                attempt(NAME, revision=revision)
            assert offline(resolve, revision=revision) == old
    hub.commit, hub.files = "d" * 40, files
    new = load(NAME, revision=revision).source
    assert offline(load, revision=revision).source == new != str(old)


def test_small_files_alone_are_kept_for_offline_use_too(hub):
    for hub.commit in (COMMIT, "d" * 40):
        folder = resolve(NAME, weights=False)
        assert offline(resolve, weights=False) == folder == folder.with_name(hub.commit)


def test_weights_that_an_earlier_upload_left_are_seen_before_the_download(hub, tmp_path):
    files = hub.files
    for digit, added, message in [
        ("1", ["model.safetensors"], "has both"),
        ("2", ["adapter_config.json", "adapter_model.bin"], "merge the adapter"),
    ]:
        hub.commit, hub.files = digit * 40, files | dict.fromkeys(added, b"{}")
        with pytest.raises(ValueError, match=message):
            load(NAME)
    assert not list(tmp_path.rglob("*.safetensors"))
    hub.commit, hub.files = COMMIT, {n: x for n, x in files.items() if not n.startswith("model-")}
    hub.files["model.safetensors"] = save(tensors_of("qwen3_moe"))
    assert_same_weights(load(NAME), shared_model("qwen3_moe"))


def test_weights_that_are_not_cached_cannot_be_had_offline(hub, monkeypatch):
    resolve(NAME, weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=f"{NAME}.*HF_HUB_OFFLINE"):
        load(NAME)


@pytest.mark.parametrize(
    ("changes", "message"), [({"model_type": "gpt2"}, "gpt2"), ({"vocab_size": 10**12}, "GB")]
)
def test_a_model_that_would_be_refused_is_not_downloaded(hub, tmp_path, changes, message):
    write_config(tmp_path, "qwen3_moe", **changes)
    hub.files["config.json"] = (tmp_path / "config.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        mojax.load(NAME)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_what_the_hub_refuses(hub):
    with pytest.raises(FileNotFoundError, match="'tiny/typo' is not a folder, nor a model on the"):
        resolve("tiny/typo")
    with pytest.raises(FileNotFoundError, match=f"{NAME} has no revision 'v2'"):
        resolve(NAME, revision="v2")
    hub.failure = (403, "GatedRepo")
    with pytest.raises(PermissionError, match=f"{NAME} is gated.*HF_TOKEN"):
        resolve(NAME)


def test_a_mistyped_folder(hub, tmp_path, monkeypatch):
    folder = write_config(tmp_path / "my-model", "llama")
    monkeypatch.chdir(tmp_path)
    assert resolve("my-model") == folder
    for typo in ("my-modle", "./my-modle", tmp_path / "my-modle"):
        with pytest.raises(FileNotFoundError, match=r"my-modle.*did you mean .*my-model\?"):
            resolve(typo)
    with pytest.raises(NotADirectoryError, match="is a file; give the folder"):
        resolve(folder / "config.json")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load(tmp_path)
    with pytest.raises(ValueError, match="a Hub name or a folder, got None"):
        load(None)
