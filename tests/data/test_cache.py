import os
import shutil
import sys
import time
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import fairray
from fairray import RunError, UserError, clear_cache, list_cache
from fairray.data import demo
from fairray.data.row_cache import Filling, RowCache, fill, filled, no_progress
from fairray.experiments.stages import prepare
from fairray.experiments.workspace import Workspace
from fairray.storage import checksums
from fairray.storage.cache import make_room
from fairray.storage.cache_use import claims_released
from tests.support import FROZEN, cut, edited_manifest, in_background, train_briefly, wait_until, zeroed

VALUES = np.arange(70 * 6, dtype=np.float32).reshape(70, 2, 3)
STALLS_IN_ITS_SECOND_SHARD = """
import numpy, time
from fairray.data import row_cache
seal, sealed = row_cache.seal, []
row_cache.seal = lambda path: time.sleep(600) if sealed else sealed.append(seal(path))
values = numpy.arange(70 * 6, dtype="float32").reshape(70, 2, 3)
for keys in numpy.arange(8, dtype="uint64").reshape(2, 4):
    row_cache.RowCache.named("features", [b"tower"]).add(keys, {"values": values[keys]})
"""
READS_AND_STALLS = """
import numpy, time
from fairray.data import row_cache
row_cache.RowCache.named("features", [b"tower"]).find(numpy.arange(8, dtype="uint64"))
open("has-read", "w")
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def filling(rows, asked, tower=b"tower", kind="features"):
    def compute(items, keys):
        asked.extend(items.tolist())
        return {"values": VALUES[items]}

    rows = np.array(rows)
    return Filling(RowCache.named(kind, [tower]), rows.astype("uint64"), rows, None, lambda *_: compute, 8)


def computed(rows=range(70), run=fill, **options):
    """Which rows the cache lacked."""
    cached = filled(filling(rows, asked := [], **options), "", no_progress, run)
    np.testing.assert_array_equal(cached.read(np.arange(len(rows))), VALUES[list(rows)])
    return asked


def test_only_what_this_tower_has_not_seen_is_computed_and_only_once():
    assert computed([7, 2, 5, 2]) == [2, 5, 7]
    assert computed([5, 0, 7, 9]) == [0, 9]
    assert computed([9, 7]) == []
    assert computed([9, 7], tower=b"another tower") == [7, 9]


def test_rows_come_back_in_any_order_across_shards():
    assert len(computed()) == 70 and computed([69, 0, 16, 15, 16, 40]) == []


@pytest.mark.parametrize("workers", [1, 2, 4, 100])
def test_workers_fill_the_same_shards_and_one_that_takes_over_repeats_none(cache, workers):
    def run(whole):
        parts = whole.shared_among(workers)
        assert len(parts) <= workers and len(parts) > (workers > 1)
        for part in (*parts, parts[0]):
            fill(part)

    assert computed(run=run) == list(range(70)) and len(list(cache.glob("features/*/*"))) == 9


def test_a_killed_writer_loses_only_its_shard_and_a_living_one_is_not_cleared(cache, tmp_path):
    with in_background([sys.executable, "-c", STALLS_IN_ITS_SECOND_SHARD], tmp_path / "log") as writer:
        wait_until(lambda: len(list(cache.glob("features/*/*"))) == 2, writer)
        assert clear_cache() == {"bytes": 0, "busy": 1}
    assert computed(range(10)) == [4, 5, 6, 7, 8, 9]
    assert not list(cache.glob("features/*/.partial-*"))


def test_a_shard_alone_is_computed_again_wherever_it_was_cut_or_zeroed():
    computed(range(16))
    path = RowCache.named("features", [b"tower"]).path_of(np.arange(8, dtype="uint64"))
    whole = path.read_bytes()
    for start in range(0, len(whole), 23):
        for content in {whole[:start], whole[:start] + bytes(16) + whole[start + 16 :]} - {whole}:
            path.write_bytes(content)
            assert computed(range(16)) == list(range(8)) and path.read_bytes() == whole


def test_a_large_shard_is_checked_once_and_again_when_it_changes(cache, monkeypatch):
    def counted(file, read=checksums._read_sums):
        reads.append(file.name)
        return read(file)

    reads, _ = [], computed(range(8))
    (path,) = cache.glob("features/*/*")
    monkeypatch.setattr(checksums, "CHUNK_BYTES", path.stat().st_size - 1)
    monkeypatch.setattr(checksums, "_read_sums", counted)
    assert [computed(range(8)) for _ in range(3)] == [[]] * 3 and len(reads) == 1
    # Past a tick of the file system's clock.
    time.sleep(0.02)
    path.write_bytes(path.read_bytes().replace(VALUES[4].tobytes(), bytes(24)))
    assert computed(range(8)) == list(range(8))


def test_clearing_the_cache_meanwhile_is_an_error_and_never_a_wrong_row():
    def run(whole):
        first, second = whole.shared_among(2)
        fill(first), clear_cache(), fill(second)

    with pytest.raises(RunError, match="was cleared"):
        computed(range(16), run)
    assert computed(range(16)) == list(range(8))


def test_clearing_removes_the_named_kinds_and_nothing_of_the_users(cache):
    pixels, features = (
        filled(filling([0], [], kind=kind), "", no_progress) for kind in ("pixels", "features")
    )
    (cache / "pixels/thesis.pdf").touch()
    listed = list_cache()["kinds"]["pixels"]
    assert (listed["entries"], listed["bytes"]) == (1, pixels.paths[0].stat().st_size)
    assert clear_cache(["pixels"]) == {"bytes": listed["bytes"], "busy": 0}
    assert features.paths[0].exists() and (cache / "pixels/thesis.pdf").exists()
    with pytest.raises(RunError, match="has gone from the cache"):
        pixels.read(np.array([0]))
    with pytest.raises(UserError, match="choose among"):
        clear_cache([".."])


def shard_of(tower, days_ago):
    (path,) = filled(filling(range(8), [], tower), "", no_progress).paths
    os.utime(path, (0, time.time() - days_ago * 86400))
    return path


def test_the_limit_drops_what_was_used_longest_ago_and_no_more(cache, monkeypatch):
    with claims_released():
        oldest, old, recent = shard_of(b"a", 3), shard_of(b"b", 2), shard_of(b"c", 1)
        assert computed(range(8), tower=b"a") == []
    (mine := cache / "features/thesis.pdf").write_bytes(bytes(10**5))
    monkeypatch.setenv("FAIRRAY_CACHE_LIMIT", f"{3 * old.stat().st_size} B")
    computed(range(8), tower=b"d")
    assert [path.exists() for path in (oldest, old, recent, mine)] == [True, False, True, True]


def test_the_limit_drops_other_datas_shards_of_a_tower_in_use_but_none_of_this_runs(monkeypatch):
    with claims_released():
        other = shard_of(b"tower", 0)
    monkeypatch.setenv("FAIRRAY_CACHE_LIMIT", "1B")
    assert len(computed(range(8, 70))) == 62 and computed(range(8, 70)) == [] and not other.exists()


def test_the_limit_spares_what_another_process_needs_until_that_is_killed(tmp_path, monkeypatch):
    with claims_released():
        path = shard_of(b"tower", 9)
    monkeypatch.setenv("FAIRRAY_CACHE_LIMIT", "1B")
    with in_background([sys.executable, "-c", READS_AND_STALLS], tmp_path / "log") as reader:
        wait_until((tmp_path / "has-read").exists, reader)
        make_room()
        assert path.exists()
    make_room()
    assert not path.exists()


@pytest.mark.parametrize("limit", ["500", "much", "-1GB"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, limit):
    monkeypatch.setenv("FAIRRAY_CACHE_LIMIT", limit)
    with pytest.raises(UserError, match="as in 500GB"):
        computed()


def test_the_demos_data_is_written_once_and_again_when_it_is_damaged(monkeypatch):
    monkeypatch.setitem(demo.SIMULATIONS, "builtin:few", (demo.SHORTCUT, 5))
    manifest = demo.demo_manifest("builtin:few")
    assert manifest.stat().st_ino == demo.demo_manifest("builtin:few").stat().st_ino
    scan = manifest.with_name("scans") / "3-left.png"
    for file, damage in ((manifest, cut), (scan, zeroed), (scan, os.remove)):
        whole = file.read_bytes()
        damage(file)
        assert demo.demo_manifest("builtin:few") == manifest and file.read_bytes() == whole


class Totals(fairray.Listener):
    def __init__(self):
        self.done = {}

    @contextmanager
    def stage(self, name, total, done=0):
        yield (units := []).append
        assert sum(units) == total
        self.done[name] = total


def prepared(job):
    workspace = Workspace(None, totals := Totals())
    return prepare(job, workspace.dataset(job), workspace).inputs.images, totals.done


def test_the_images_that_trained_towers_embed_are_counted(make_job, tmp_path):
    train_briefly(make_job("train.epochs=1", "evaluation.test=false"), tmp_path / "run", totals := Totals())
    assert totals.done["Embedding images"] == 80


def test_a_changed_image_costs_one_image_and_scoring_alone_encodes_no_training_row(
    make_job, manifest, tmp_path
):
    shutil.copytree(manifest.parent / "scans", tmp_path / "scans")
    images = f"data.images={tmp_path}"
    assert prepared(make_job(images, "train.epochs=0"))[1]["Encoding images"] == 160
    before, done = prepared(make_job(images, *FROZEN))
    assert done["Encoding images"] == 240
    Image.effect_noise((32, 32), 60).save(tmp_path / "scans/0-left.png")
    after, done = prepared(make_job(images, *FROZEN))
    assert done["Encoding images"] == done["Checking images"] == 1
    assert torch.ne(before(np.arange(400)), after(np.arange(400))).any(dim=1).nonzero().tolist() == [[0]]


@pytest.mark.parametrize("towers", [FROZEN, ("model.train_image=1", "model.train_text=none")])
def test_one_percent_more_images_cost_one_percent_of_the_work_and_leave_every_shard(
    make_job, manifest, tmp_path, cache, towers
):
    fewer = edited_manifest(manifest, tmp_path / "rows.csv", lambda rows: rows[:-4])
    prepared(make_job(fewer, *towers))
    before = {path: path.stat() for path in cache.glob("*/*/*")}
    done = prepared(make_job(*towers))[1]
    assert done.pop("Reading images") == 400 and set(done.values()) == {4}
    after = {path: path.stat() for path in cache.glob("*/*/*")}
    assert all(after[path].st_mtime_ns == status.st_mtime_ns for path, status in before.items())
    added = [pa.ipc.open_file(path).read_all().num_rows for path in after.keys() - before.keys()]
    assert added == [4] * len(done)
