"""S3 servers for tests: moto on loopback, and SeaweedFS on a test host. Clients get dummy keys and no other address."""

import contextlib
import json
import logging
import os
import shutil
import threading
import uuid
from pathlib import Path
from unittest import mock

import fsspec

from powertrain.paths import remote_path

KEY, SECRET = "testing", "testing-secret"


def client_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # so that the retries that tests see are ours
        "no_proxy": "*",
    }


class Moto:
    """`requests` lists (method, path and query). `fault(method, path)` may return (status, code) as the answer."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        self.app, self.requests, self.fault = create_backend_app("s3"), [], None
        self.server = make_server("127.0.0.1", 0, self.answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"

    def answer(self, request, start_response):
        method, path = request["REQUEST_METHOD"], f"{request['PATH_INFO']}?{request['QUERY_STRING']}".rstrip("?")
        self.requests.append((method, path))
        if not (failure := self.fault and self.fault(method, path)):
            return self.app(request, start_response)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start_response(f"{failure[0]} {failure[1]}", [("Content-Type", "application/xml")])
        body = f"<Error><Code>{failure[1]}</Code><Message>{failure[1]}</Message></Error>"
        return [] if method == "HEAD" else [body.encode()]

    def new_bucket(self):
        bucket = remote_path.RemotePath(f"s3://test-{uuid.uuid4().hex[:8]}")
        bucket.fs.mkdir(str(bucket))
        return str(bucket)


@contextlib.contextmanager
def moto_server():
    """This process, and those that it starts, use the server for `s3://`."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with mock.patch.dict(os.environ, client_environment("http://127.0.0.1:1")), mock.patch.dict(fsspec.config.conf):
        moto = Moto()
        os.environ.update(client_environment(moto.endpoint))
        fsspec.config.conf["s3"] = {"endpoint_url": moto.endpoint}  # it reads the environment only at its import
        threading.Thread(target=moto.server.serve_forever, args=(0.05,), daemon=True).start()
        remote_path.forget_clients()
        try:
            yield moto
        finally:
            remote_path.forget_clients()
            moto.server.shutdown()
            moto.server.server_close()


def objects(url):
    """The names of all objects under a URL."""
    folder = remote_path.RemotePath.of(url)
    return sorted(path.relative_to(folder) for path in folder.sizes())


def download(url, folder):
    for name in objects(url):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(remote_path.RemotePath.of(f"{url}/{name}").read_bytes())
    return folder


def upload(folder, url):
    for path in filter(Path.is_file, folder.rglob("*")):
        (remote_path.RemotePath.of(url) / path.relative_to(folder)).write_bytes(path.read_bytes())
    return url


def start_seaweedfs(host):
    """On a host of tests/hosts, which ends it. Returns the clients' environment; the server takes seconds to answer."""
    weed = shutil.which("weed", path=f"{Path(__file__).parents[2] / '.venv-seaweedfs/bin'}:{os.environ['PATH']}")
    assert weed, "These tests need SeaweedFS. `make test-hosts` installs it with micromamba."
    data, keys = host.folder / "seaweedfs", host.folder / "seaweedfs-keys.json"
    data.mkdir()
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    keys.write_text(json.dumps({"identities": [identity]}))
    flags = [f"-dir={data}", f"-ip={host.address}", "-master.telemetry=false", "-master.peers=none"]
    flags += ["-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"]
    flags += ["-s3", f"-s3.config={keys}", "-s3.port.iceberg=0"]
    flags += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    host.start(weed, "server", *flags, cwd=data)
    return client_environment(f"http://{host.address}:8333")
