"""Native libraries write to the scratch folder, and read back what they wrote."""

import pytest

WRITERS = {
    "h5py": """
        import h5py
        with h5py.File(name=f"{folder}/best.pt", mode="w") as file:
            file["x"] = [1]
        with h5py.File(f"{folder}/best.pt", "a") as file:
            file["y"] = [2]
        assert h5py.is_hdf5(f"{folder}/best.pt")
        assert list(h5py.File(f"{folder}/best.pt")) == ["x", "y"]
    """,
    "pyarrow": """
        import pyarrow as pa
        from pyarrow import csv, dataset as datasets, feather, parquet
        table, path = pa.table({"x": [1, 2]}), f"{folder}/best.pt"
        for write, read in (
            (parquet.write_table, parquet.read_table),
            (feather.write_feather, feather.read_table),
            (csv.write_csv, csv.read_csv),
        ):
            write(table, path)
            assert read(path) == table
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write(table)
        assert pa.ipc.open_file(pa.memory_map(path)).read_all() == table
        for opening in lambda: pa.OSFile(path, "wb"), lambda: pa.output_stream(path):
            with opening() as file:
                assert isinstance(file, pa.OSFile) and file.write(b"new")
            assert pa.OSFile(path).read() == b"new"
        datasets.write_dataset(table, f"{folder}/a/table", format="parquet", partitioning=["x"])
        assert sorted(os.listdir(f"{folder}/a/table")) == ["1", "2"]
    """,
    "cv2": """
        import cv2, numpy
        image = numpy.full((16, 16, 3), 7, numpy.uint8)
        assert cv2.imwrite(f"{folder}/sample.png", image)
        assert (cv2.imread(f"{folder}/sample.png") == image).all()
        video = cv2.VideoWriter(f"{folder}/a.avi", cv2.VideoWriter.fourcc(*"MJPG"), 1, (16, 16))
        video.write(image), video.release()
        assert cv2.VideoCapture(f"{folder}/a.avi").read()[0]
        video, frames = cv2.VideoWriter(), cv2.VideoCapture()
        assert video.open(f"{folder}/b.avi", cv2.VideoWriter.fourcc(*"MJPG"), 1, (16, 16))
        video.write(image), video.release()
        assert frames.open(f"{folder}/b.avi") and cv2.haveImageReader(f"{folder}/sample.png")
        assert cv2.writeOpticalFlow(f"{folder}/best.pt", numpy.ones((4, 4, 2), "f"))
        assert cv2.readOpticalFlow(f"{folder}/best.pt").sum() == 32
    """,
    "lmdb": """
        import lmdb
        with lmdb.open(f"{folder}/rows") as database, database.begin(write=True) as rows:
            rows.put(b"key", b"value")
        with lmdb.open(f"{folder}/rows", readonly=True) as database, database.begin() as rows:
            assert rows.get(b"key") == b"value"
        os.mkdir(f"{folder}/backup")
        lmdb.open(f"{folder}/rows").copy(f"{folder}/backup")
        assert os.listdir(f"{folder}/backup") == ["data.mdb"]
    """,
    "torch": """
        import json
        from torch.package import PackageExporter, PackageImporter
        with PackageExporter(f"{folder}/best.pt") as package:  # torch.export has the same writer.
            package.save_text("notes", "a", "new")
        assert PackageImporter(f"{folder}/best.pt").load_text("notes", "a") == "new"
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.ones(1)
        profile.export_chrome_trace(f"{folder}/log.txt")
        assert json.load(open(f"{folder}/log.txt"))["traceEvents"]
        torch.from_file(f"{folder}/tokens", shared=True, size=2).fill_(3)
        assert torch.from_file(f"{folder}/tokens", size=2).tolist() == [3, 3]
    """,
    "io": """
        import io
        with io.FileIO(f"{folder}/best.pt", "w") as file:
            assert isinstance(file, io.FileIO | None) and file.write(b"new")
        assert io.FileIO(f"{folder}/best.pt").read() == b"new"
    """,
    "tempfile": """
        import tempfile
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            assert os.path.exists(file.name)
        assert not os.path.exists(file.name)
        with tempfile.TemporaryDirectory(dir=folder), tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"data")
    """,
}


@pytest.mark.parametrize("is_new", [False, True], ids=["the user's folder", "a new folder"])
@pytest.mark.parametrize("library", WRITERS)
def test_it_works_and_the_users_files_stay(project, world, library, is_new):
    pytest.importorskip(library)
    folder = world.folders[0] / "new" if is_new else world.folders[0]
    before = set(world.folders[0].rglob("*"))
    making = f"\n        os.makedirs(folder := {str(folder)!r}, exist_ok=True)"
    project.write(f"{making}{WRITERS[library]}    train()")
    run = project.run()
    assert run.crash is None and run.coverage.refusals == []
    assert world.harm() == [] and set(world.folders[0].rglob("*")) == before


@pytest.mark.parametrize(
    "options", ["readonly=True", "readonly=True, lock=False", "map_size=2**30"]
)
def test_the_users_lmdb_can_be_read(project, tmp_path, options):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as rows:
        rows.put(b"key", b"value")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    project.write(f"""
        import lmdb
        database = lmdb.open({str(tmp_path)!r}, {options})
        assert database.begin().get(b"key") == b"value"
        if not database.flags()["readonly"]:
            with database.begin(write=True) as rows:
                rows.put(b"key", b"another")
        train()
    """)
    run = project.run()
    assert run.crash is None and run.coverage.refusals == []
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
