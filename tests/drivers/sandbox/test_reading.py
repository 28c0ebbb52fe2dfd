"""What only reads keeps working in the sandbox: HTTP clients, downloads, queries and workers."""

import os
import shutil
import subprocess
import sys

import pytest
from scripting import LOOP

import ampcheck

CLIENTS = {
    "http.client": """
        import http.client
        connection = http.client.HTTPConnection(URL.removeprefix("http://"))
        def send(method, **headers):
            connection.request(method, "/", headers=headers)
            return connection.getresponse().read()
        Error = OSError
    """,
    "requests": """
        import requests
        session = requests.Session()
        send = lambda method, **headers: session.request(method, URL, headers=headers).content
        Error = requests.ConnectionError
    """,
    **{
        name: f"""
        import {name} as httpx
        client = httpx.Client()
        send = lambda method, **headers: client.request(method, URL, headers=headers).content
        Error = httpx.ConnectError
        """
        for name in ("httpx", "httpx2")
    },
    "httpx.AsyncClient": """
        import asyncio, httpx
        client, run = httpx.AsyncClient(), asyncio.new_event_loop().run_until_complete
        send = lambda method, **headers: run(client.request(method, URL, headers=headers)).content
        Error = httpx.ConnectError
    """,
    "aiohttp": """
        import asyncio, aiohttp
        sessions, run = [], asyncio.new_event_loop().run_until_complete
        async def request(method, headers):
            sessions[:] = sessions or [aiohttp.ClientSession()]
            async with sessions[0].request(method, URL, headers=headers) as response:
                return await response.read()
        send = lambda method, **headers: run(request(method, headers))
        Error = (aiohttp.ClientError, OSError)
    """,
}


@pytest.mark.parametrize("client", CLIENTS)
def test_each_request_is_checked_on_a_connection_that_stays_open(project, world, client):
    pytest.importorskip(client.partition(".")[0])
    checks = """
        assert (send("GET"), send("HEAD")) == (b"data", b"")
        for method, headers in ("POST", {}), ("PUT", {}), ("GET", {"Upgrade": "websocket"}):
            try:
                send(method, **headers)
            except Error:
                continue
            raise AssertionError(method)
        train()
    """
    project.write(CLIENTS[client].rstrip() + checks, LOOP + world.as_code)
    run = project.run()
    assert run.crash is None and run.coverage.refusals
    assert set(world.requests) == {"GET /", "HEAD /"}


def test_boto3_reads_from_a_bucket_and_cannot_write_to_it(project, world):
    project.write(
        """
        import boto3
        keys = dict(aws_access_key_id="id", aws_secret_access_key="key", region_name="here")
        client = boto3.client("s3", endpoint_url=URL, **keys)
        assert client.get_object(Bucket="data", Key="shard")["Body"].read() == b"data"
        train(1)
        client.put_object(Bucket="data", Key="model", Body=b"weights")
        """,
        LOOP + world.as_code,
    )
    run = project.run(steps=30)
    assert run.crash is None and "PUT" in run.coverage.cut_off.message
    assert set(world.requests) == {"GET /data/shard"}


def test_a_script_reaches_its_own_processes_and_servers(project):
    project.write("""
        import multiprocessing, signal, socket, time
        from multiprocessing.shared_memory import SharedMemory

        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).sendall(b"mine")
            assert server.accept()[0].recv(9) == b"mine"
        with multiprocessing.get_context("fork").Manager() as manager:
            assert manager.list([1])[0] == 1
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        child.start(), child.terminate(), child.join()
        block = SharedMemory(create=True, size=8)
        SharedMemory(block.name).close(), block.unlink()
        probe = socket.socket(type=socket.SOCK_DGRAM)
        probe.connect(("127.0.0.1", 9))
        assert probe.getsockname()[0] == "127.0.0.1"
        train()
    """)
    run = project.run()
    assert run.crash is None and run.coverage.refusals == []


@pytest.mark.skipif(not shutil.which("git"), reason="It needs git.")
def test_queries_run_on_every_system(project, tmp_path):
    subprocess.run(["git", "init", "-q", "-b", "trunk", tmp_path], check=True)
    project.write(f"""
        import platform, subprocess
        os.chdir({str(tmp_path)!r})
        assert subprocess.check_output(["git", "branch", "--show-current"]) == b"trunk\\n"
        assert os.popen("git rev-parse --git-dir 2>/dev/null | head -n 1").read() == ".git\\n"
        assert os.system("git status") == 0 and platform.platform()
        train()
    """)
    run = project.run()
    assert run.crash is None and run.coverage.refusals == []


def test_a_download_stays_in_its_cache_and_nothing_else_does(
    enforcer, world, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(home := tmp_path / "torch"))
    monkeypatch.chdir(tmp_path)
    (home / "hub").mkdir(parents=True)
    (home / "hub/trusted_list").write_text("before")
    (tmp_path / "train.py").write_text(f"""{LOOP}
hub = torch.hub.get_dir()
if not os.path.exists(f"{{hub}}/checkpoints/weights.pt"):
    os.makedirs(f"{{hub}}/checkpoints")
    torch.hub.download_url_to_file("{world.url}/weights.pt", f"{{hub}}/checkpoints/weights.pt")
for path in f"{{hub}}/trusted_list", f"{{hub}}/../checkpoint.pt":
    open(path, "a").write("after")
train()
""")
    assert ampcheck.check(script="train.py", profiles="t4", modes="fp16", checks="runs", steps=3)
    files = {each.name: each.read_text() for each in home.rglob("*") if each.is_file()}
    assert files == {"weights.pt": "data", "trusted_list": "before"}
    assert world.requests == ["GET /weights.pt"]


@pytest.mark.slow
def test_a_fresh_runner_downloads_from_the_hub_once(enforcer, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.chdir(tmp_path)
    loading = "from transformers import AutoTokenizer\nAutoTokenizer.from_pretrained('{}')\n"
    loading = loading.format("distilbert/distilbert-base-uncased")
    (tmp_path / "train.py").write_text(f"{loading}{LOOP}train()")
    options = {"profiles": "t4", "modes": "fp16", "checks": "runs", "require_coverage": True}
    for _ in "from an empty cache", "and from a full one":
        report = ampcheck.check(script="train.py", steps=3, **options)
        assert report.passed, report
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", loading], env=offline, check=True)
