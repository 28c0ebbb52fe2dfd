"""A script reads the files that it has written, or is told that it has not."""

import sqlite3
import sys
from contextlib import closing

import pytest

from ampcheck.errors import InputError


def test_numpy_and_pyarrow_read_the_scripts_own_version(project):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    parquet.write_table(arrow.table({"x": [1]}), project.path / "table.parquet")
    (project.path / "numbers.txt").write_text("1\n")
    project.write("""
        import numpy, pyarrow.parquet

        numpy.savetxt("numbers.txt", [2])
        assert numpy.loadtxt("numbers.txt") == 2
        with open("table.parquet", "wb") as file:
            pyarrow.parquet.write_table(pyarrow.table({"x": [2]}), file)
        assert pyarrow.parquet.read_table("table.parquet").to_pydict() == {"x": [2]}
        assert pyarrow.parquet.ParquetFile("table.parquet").read().to_pydict() == {"x": [2]}
        train()
    """)
    assert project.run().crash is None
    assert (project.path / "numbers.txt").read_text() == "1\n"


@pytest.mark.parametrize("opening", ['"rows.db"', '"file:rows.db?mode=ro", uri=True'])
def test_a_database_keeps_the_rows_in_its_write_ahead_log(project, tmp_path, opening):
    with closing(sqlite3.connect(tmp_path / "rows.db", isolation_level=None)) as database:
        database.executescript(
            "pragma journal_mode=wal; create table t (x); insert into t values (7)"
        )
        project.write(f"""
            import sqlite3
            os.chdir({str(tmp_path)!r})
            assert sqlite3.connect({opening}).execute("select x from t").fetchall() == [(7,)]
            train()
        """)
        assert project.run().crash is None


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells who opens a file.")
def test_a_read_that_bypasses_the_redirection_is_an_error(project):
    (project.path / "split.txt").write_text("old")
    project.write("""
        import posix
        from pathlib import Path

        Path("split.txt").write_text("new")
        posix.open("split.txt", os.O_RDONLY)
        train()
    """)
    with pytest.raises(InputError, match=r"changed .*split\.txt.* your old version"):
        project.run()
