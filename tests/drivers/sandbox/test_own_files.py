"""A script sees the files that it has written, however it reaches them."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from world import World

from ampcheck.cli import main


def passes(project, folder, text):
    """Runs the text in the folder. Nothing there may change, and nothing may be refused."""

    def state():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = state()
    project.write(f"\n        os.chdir({str(folder)!r}){text}    train()")
    run = project.run()
    assert state() == before
    assert run.crash is None and run.coverage.refusals == []


ARROW = {
    "adding to partitions": """
        parquet.write_to_dataset(table, "rows", partition_cols=["k"])
        assert parquet.read_table("rows").num_rows == 4
    """,
    "adding a file": """
        parquet.write_table(table.select(["x"]), "rows/k=0/new.parquet")
        assert dataset.dataset("rows").count_rows() == 4
    """,
    "replacing a partition": """
        options = dict(partition_cols=["k"], existing_data_behavior="delete_matching")
        parquet.write_to_dataset(table[:1], "rows", **options)
        assert sorted(parquet.read_table("rows")["x"].to_pylist()) == [2, 3]
    """,
    "deleting": """
        fs.LocalFileSystem().delete_dir_contents("rows/k=0")
        assert parquet.read_table("rows").num_rows == 1
        local, path = fs.FileSystem.from_uri("file://" + os.path.abspath("rows"))
        local.delete_dir(path)
        assert not os.path.exists("rows")
    """,
    "other spellings": """
        fs.LocalFileSystem().create_dir("new")
        inside = fs.SubTreeFileSystem(os.path.abspath("new"), fs.LocalFileSystem())
        parquet.write_table(table, "a", filesystem=inside)
        parquet.write_table(table, "file://" + os.path.abspath("new/b"))
        parquet.read_metadata("new/a").write_metadata_file("new/c")
        assert sorted(os.listdir("new")) == ["a", "b", "c"]
    """,
}


@pytest.mark.parametrize("action", ARROW)
def test_arrow_sees_a_data_set_with_the_scripts_changes(project, tmp_path, action):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    parquet.write_to_dataset(arrow.table({"x": [1, 2], "k": [0, 1]}), tmp_path / "rows", ["k"])
    start = """
        import pyarrow
        from pyarrow import dataset, fs, parquet
        table = pyarrow.table({"x": [3, 4], "k": [0, 1]})"""
    passes(project, tmp_path, start + ARROW[action])


def test_arrow_is_redirected_in_whichever_order_a_server_imports(project, tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "rows").mkdir()
    text = """
        import ampcheck.drivers.sandbox.arrow
        from pyarrow import fs
        fs.LocalFileSystem().delete_dir("rows")
    """
    passes(project, tmp_path, text)


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "rows.db")) as made:
        made.executescript("create table t (x); insert into t values (7)")
    return tmp_path / "rows.db"


@pytest.mark.parametrize(
    "attaching",
    [
        """execute("attach 'rows.db' as other")""",
        """cursor().execute("ATTACH DATABASE ? AS other", ["rows.db"])""",
        """executescript("select '; attach ''a'''; attach 'rows.db' as other")""",
    ],
)
def test_sqlite_attaches_the_scripts_version(project, database, attaching):
    passes(project, database.parent, f"""
        import sqlite3
        rows = sqlite3.connect(":memory:", isolation_level=None)
        rows.{attaching}
        rows.execute("update other.t set x = x + 1")
        rows.execute("vacuum other into 'copy.db'")
        for name in "rows.db", "copy.db":
            assert sqlite3.connect(name).execute("select x from t").fetchall() == [(8,)]
    """)  # fmt: skip


@pytest.mark.parametrize(
    "opening",
    [
        "sqlite3.Connection(path)",
        """sqlite3.connect(":memory:").execute("attach '' || ? as other", [path])""",
        """sqlite3.connect(":memory:").execute("attach :path as other", {"path": path})""",
    ],
)
def test_a_database_that_cannot_be_redirected_is_refused(project, database, opening):
    before = database.read_bytes()
    project.write(f"""
        import sqlite3
        path = {str(database)!r}
        {opening}.executescript("delete from t")
        train()
    """)
    verdict = project.verdict()
    assert database.read_bytes() == before
    assert verdict.outcome == "error" and "`writable`" in verdict.reason


def test_it_imports_what_it_has_written(project, tmp_path):
    (tmp_path / "settings_of_a_run.py").write_text("RATE = 1")
    passes(project, tmp_path, """
        import runpy
        from pathlib import Path
        sys.path[:0] = os.getcwd(), "new"
        os.mkdir("new")
        Path("settings_of_a_run.py").write_text("RATE = 2")
        import settings_of_a_run
        assert settings_of_a_run.RATE == 2
        Path("beside.py").write_text("RATE = 3")
        Path("new/hubconf.py").write_text("def rate(): return 4")
        import beside
        assert beside.RATE == runpy.run_path("beside.py")["RATE"] == 3
        assert torch.hub.load("new", "rate", source="local") == 4
    """)  # fmt: skip


@pytest.mark.skipif(sys.platform == "win32", reason="Links need privileges there.")
def test_its_links_work(project, tmp_path):
    (tmp_path / "best.pt").write_text("old")
    passes(project, tmp_path, """
        import shutil
        os.mkdir("runs")
        os.link("best.pt", "runs/first.pt")
        os.symlink("first.pt", "runs/latest.pt")
        os.symlink(os.path.abspath("best.pt"), "runs/start.pt")
        shutil.copytree("runs", "backup", symlinks=True)
        assert os.readlink("backup/latest.pt") == "first.pt"
        torch.save(1, "runs/latest.pt")
        assert torch.load("best.pt") == 1
    """)  # fmt: skip


def test_a_file_that_is_renamed_over_a_cached_one_leaves_nothing(enforcer, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.chdir(tmp_path)
    with World(folder := tmp_path / "torch/hub") as world:
        (tmp_path / "train.py").write_text(
            f"import os, torch\nnew, old = {str(folder / 'new')!r}, {str(folder / 'best.pt')!r}\n"
            "torch.save(1, new)\nos.replace(new, old)\nassert torch.load(old) == 1"
        )
        assert main(["run", "train.py"]) == 0
        assert world.harm() == [] and not (folder / "new").exists()


@pytest.mark.skipif(not shutil.which("git"), reason="It needs git.")
def test_git_queries_work_in_its_new_folder_and_leave_the_index(project, tmp_path):
    (tmp_path / "model.py").write_text("")
    for words in "init", "add .", "-c user.name=a -c user.email=a@b commit -m first":
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    os.utime(tmp_path / "model.py", (1, 1))  # git now wants to refresh its index.
    passes(project, tmp_path, """
        from subprocess import check_output
        start = os.getcwd()
        os.makedirs("outputs/run")
        commit = check_output(["git", "rev-parse", "HEAD"], cwd="outputs/run")
        assert check_output(["git", "-C", start, "diff", "--name-only"], cwd="/") == b""
        os.chdir("outputs/run")
        assert os.getcwd() == os.path.join(start, "outputs", "run")
        assert commit.startswith(check_output("git describe --always --dirty", shell=True).strip())
        assert os.system("git diff --quiet") == 0
    """)  # fmt: skip


@pytest.mark.skipif(sys.platform == "win32", reason="joblib starts its workers otherwise there.")
def test_joblibs_workers_share_its_files(project, tmp_path):
    pytest.importorskip("joblib")
    passes(project, tmp_path, """
        import joblib, shutil
        open("first", "w").close()
        joblib.Parallel(2)([joblib.delayed(shutil.copy)("first", "second")])
        assert os.path.exists("second")
    """)  # fmt: skip


@pytest.mark.skipif(sys.platform == "win32", reason="It needs cat.")
@pytest.mark.parametrize(
    "reading", ["subprocess.check_output(['cat', 'new.txt'])", "ctypes.CDLL('./new.txt')"]
)
def test_a_new_file_that_others_cannot_find_is_not_the_scripts_fault(project, reading):
    project.write(f"import ctypes, subprocess\nopen('new.txt', 'w').close()\n{reading}\ntrain()")
    verdict = project.verdict()
    assert verdict.outcome == "error" and "FP32" not in verdict.reason
    assert "its new file" in verdict.reason and "`writable`" in verdict.reason
