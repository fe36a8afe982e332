import io
import pickle
import struct
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fairray import UserError
from fairray.data.images import files as files_module
from fairray.data.images import index
from fairray.data.images.picture import BadImage
from fairray.data.images.store import ImageStore
from fairray.data.manifest import load_dataset
from tests.data.test_sources import write_tar


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def write_folder(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)


def write(name, files):
    {".zip": write_zip, ".tar": write_tar, "": write_folder}[Path(name).suffix](Path(name), files)
    return Path(name)


def patch_directory(path, offset, value):
    """Change a field of the last entry in a zip's list of files."""
    content = bytearray(path.read_bytes())
    start = content.rindex(b"PK\x01\x02") + offset
    content[start : start + len(value)] = value
    path.write_bytes(content)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "location", ["part_*", "part_{1,2.zip,3.tar}", "**", ["part_1", "part_2.zip", "*.tar"]], ids=str
)
def test_a_name_is_a_path_in_any_place_or_a_bare_name_beneath_one(location):
    places = {"part_1": "a", "part_2.zip": "b", "part_3.tar": "c"}
    for place, name in places.items():
        write(place, {f"top/images/{name}.png": name.encode()})
    Path("part_labels.csv").write_text("beside the images")
    store = ImageStore(Path(location) if isinstance(location, str) else list(map(Path, location)))
    for place, name in places.items():
        for written in (f"{name}.png", f"top\\images\\{name}.png", f"{place}/top/images/{name}.png"):
            assert written in store and store.read(written) == name.encode()
    assert "other/a.png" not in store
    with pytest.raises(BadImage, match="no such image"):
        store.read("d.png")


@pytest.mark.parametrize(("place", "found"), [("scans", False), ("scans.tar", False), ("scans.zip", True)])
def test_of_single_places_only_a_zip_is_searched_for_a_bare_name(place, found):
    store = ImageStore([write(place, {"top/a.png": b"a"})])
    assert ("a.png" in store, store.read("top/a.png"), list(store.names())) == (found, b"a", ["top/a.png"])
    assert (store.location, str(store)) == (Path(place), place)


@pytest.mark.parametrize("suffix", ["", ".zip", ".tar"])
@pytest.mark.parametrize("folder", ["", "deep/"])
def test_different_files_of_one_name_are_an_error_whose_fix_works(suffix, folder):
    for part in "12":
        files = {f"{folder}x.png": part.encode(), f"{folder}copy.png": b"same", f"{part}.png": b"own"}
        write(f"part_{part}{suffix}", files)
    store = ImageStore(Path("part_*"))
    assert (store.read("copy.png"), store.read("2.png")) == (b"same", b"own")
    first, second = (f"part_{part}{suffix}/{folder}x.png" for part in "12")
    with pytest.raises(UserError, match=f"{first} or {second}, which differ; .* as in {first},"):
        store.read("x.png")
    assert (store.read(first), store.read(second)) == (b"1", b"2")


def test_a_path_comes_before_a_bare_name():
    store = ImageStore([write("a", {"masks/x.png": b"mask"}), write("b", {"x.png": b"scan"})])
    assert store.read("x.png") == b"scan"


def test_hidden_files_and_those_of_macos_stand_in_for_nothing():
    extras = {"__MACOSX/top/x.png": b"fork", ".thumbnails/x.png": b"small", ".thumbnails/y.png": b"small"}
    store = ImageStore([write("a.zip", {"top/": b"", "top/x.png": b"x"} | extras), write("b", extras)])
    assert store.read("x.png") == b"x" and "y.png" not in store and "top" not in store
    assert not any("MACOSX" in name for name in store.names())
    assert store.read(".thumbnails/y.png") == b"small"


def test_links_and_paths_that_lead_out_of_a_folder_are_followed(tmp_path):
    store = ImageStore([write("a", {"1.png": b"1"}), tmp_path / write("b", {"2.png": b"2"})])
    write("outside", {"x.png": b"x"})
    Path("a/link").symlink_to("../outside")
    Path("a/loop").symlink_to(".")
    for name in ("x.png", "link/x.png", "../outside/x.png", str(tmp_path / "outside/x.png")):
        assert store.read(name) == b"x"


def test_threads_share_one_index_which_a_pickle_leaves_behind(monkeypatch):
    files = {f"top/{number}.txt": bytes([number]) * 5000 for number in range(200)}
    store, listed = ImageStore([write("a.zip", files), write("b", {"b.png": b"b"})]), []
    monkeypatch.setattr(index, "files_in", lambda place: listed.append(place) or files_module.files_in(place))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(store.read, files)) == list(files.values())
    assert listed == [Path("a.zip"), Path("b")] and len(pickle.dumps(store)) < 1000
    for again in (pickle.loads(pickle.dumps(store)), ImageStore(store.location)):
        assert (again.read("7.txt"), str(again)) == (files["top/7.txt"], "a.zip, b")


def test_a_zips_names_may_be_utf_8_without_saying_so():
    path = write("a.zip", {"größe.png": b"x"})
    patch_directory(path, 8, bytes(2))
    path.write_bytes(path.read_bytes()[:6] + bytes(2) + path.read_bytes()[8:])
    assert ImageStore(path).read("größe.png") == b"x"


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_name_that_a_zip_holds_twice_is_an_error():
    with zipfile.ZipFile(write("a.zip", {"x.png": b"1"}), "a") as archive:
        archive.writestr("x.png", b"2")
    with pytest.raises(UserError, match=r"x\.png, which differ; pack the archive again"):
        ImageStore(Path("a.zip")).read("x.png")


@pytest.mark.parametrize(
    ("offset", "value", "error", "message"),
    [
        (8, b"\x01", UserError, r"a\.zip is encrypted"),
        (10, b"\x09", UserError, "oddly compressed"),
        (24, struct.pack("<I", 2**30), BadImage, "limit of 512 MB"),
        # A bomb that understates its size.
        (24, struct.pack("<I", 100), BadImage, "damaged within its zip"),
    ],
)
def test_a_zip_member_is_refused_for_its_cause_and_never_blown_up(offset, value, error, message):
    patch_directory(path := write("a.zip", {"x.png": bytes(2**24)}), offset, value)
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            ImageStore(path).read("x.png")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_changed_byte_in_a_zip_is_noticed():
    write_zip(path := Path("a.zip"), {"x.png": b"pixels"}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"pixels", b"pixelz"))
    with pytest.raises(BadImage, match="damaged within its zip"):
        ImageStore(path).read("x.png")


@pytest.mark.parametrize("cut", [0, 40, -30])
def test_a_cut_zip_is_refused_even_if_it_ends_in_another_zip(cut):
    np.savez(inner := io.BytesIO(), scan=np.eye(3))
    write_zip(path := Path("a.zip"), {"x.npz": inner.getvalue()}, zipfile.ZIP_STORED)
    assert ImageStore(path).read("x.npz") == inner.getvalue()
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(UserError, match=r"a\.zip is not one whole zip"):
        ImageStore(path).read("x.npz")


@pytest.mark.parametrize(
    ("location", "message"),
    [
        (["a", "absent"], "cannot read absent"),
        (["{a,absent}"], "no folder or archive absent"),
        (["a/*.png"], r"only files such as a/x\.png"),
        ([], "empty list"),
    ],
)
def test_a_place_that_is_none_is_an_error(location, message):
    write("a", {"x.png": b"x"})
    with pytest.raises(UserError, match=message):
        ImageStore(list(map(Path, location))).read("x.png")


def test_a_job_reads_parts_as_it_does_one_folder_and_never_skips_a_doubt(make_job, manifest, tmp_path):
    rows = pd.read_csv(manifest)
    files = [(name, (manifest.parent / name).read_bytes()) for name in rows.image]
    write("part_1", dict(files[::2]))
    write("part_2.zip", dict(files[1::2]))
    rows.assign(image=[Path(name).name for name in rows.image]).to_csv("rows.csv", index=False)
    sources = (f"data.manifest={tmp_path}/rows.csv", f"data.images={tmp_path}/part_*")
    job = make_job(*sources, "data.bad_images=skip")
    assert load_dataset(job).fingerprint() == load_dataset(make_job()).fingerprint()
    write("part_3", {files[0][0]: files[1][1]})
    with pytest.raises(UserError, match=r"part_1.* or .*part_3.*, which differ"):
        load_dataset(job)
