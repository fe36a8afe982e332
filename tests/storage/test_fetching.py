"""Which objects are asked for, on a bucket in memory. tests/service has a real one."""

import io
import pickle
from collections import Counter
from functools import partial, partialmethod

import numpy as np
import pytest

from fairray import RunError, UserError, list_cache
from fairray.data.manifest import load_dataset
from fairray.storage.fetching import ObjectFolder, local_path
from fairray.storage.locations import Remote
from tests.support import edited_manifest


@pytest.fixture(autouse=True)
def asked(monkeypatch, tmp_path):
    """How often each object was fetched."""
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    counts = Counter()

    def counted(real, remote, name, *target):
        counts[name] += bool(name)
        return real(remote, name, *target)

    for method in ("read", "download_file"):
        monkeypatch.setattr(Remote, method, partialmethod(partial(counted, getattr(Remote, method))))
    # It looks again at the images that may be copies.
    monkeypatch.setattr("fairray.data.checks.copied_pairs", lambda *_: [])
    return counts


def put(uri, name, content):
    Remote.at(uri).write(name, io.BytesIO(content))


@pytest.fixture
def archive(uri, manifest):
    for file in [manifest, *manifest.parent.glob("scans/*")]:
        put(uri, str(file.relative_to(manifest.parent)), file.read_bytes())
    return f"data.manifest={uri}/manifest.csv", "data.images=null"


def test_only_the_jobs_images_are_fetched_once_and_none_is_kept(make_job, archive, uri, asked, tmp_path):
    where = "data.where={sex: female}"
    here, there = (load_dataset(make_job(*settings, where)) for settings in ((), archive))
    assert there.fingerprint() == here.fingerprint() and np.array_equal(there.sketches, here.sketches)
    assert +asked == Counter(here.images) and len(here) < 300
    assert not list(tmp_path.glob("cache/**/*.png"))

    asked.clear()
    put(uri, here.images[0], here.store.read(here.images[1]) + b"\0")
    changed = load_dataset(make_job(*archive, where))
    assert +asked == {here.images[0]: 1} and np.flatnonzero(changed.digests != here.digests).tolist() == [0]


@pytest.mark.parametrize("images", ["URI/part-*", "[URI/part-0, URI/part-1]", "[URI/part-0, HERE/part-1]"])
def test_several_folders_are_read_as_on_a_disk(make_job, manifest, uri, asked, tmp_path, images):
    (tmp_path / "part-1/scans").mkdir(parents=True)
    for number, file in enumerate(sorted(manifest.parent.glob("scans/*"))):
        put(uri, name := f"part-{number % 2}/scans/{file.name}", file.read_bytes())
        if number % 2:
            (tmp_path / name).write_bytes(file.read_bytes())
    few = edited_manifest(manifest, tmp_path / "rows.csv", lambda rows: rows[:40])
    found = load_dataset(
        make_job(few, "data.images=" + images.replace("URI", uri).replace("HERE", str(tmp_path)))
    )
    assert found.fingerprint() == load_dataset(make_job(few)).fingerprint()
    assert asked.total() == (20 if "HERE" in images else 40)


def test_an_absent_object_is_a_bad_image_but_an_outage_never_is(make_job, archive, uri, monkeypatch):
    Remote.at(uri).delete("scans/0-left.png")
    with pytest.raises(UserError, match=f"no such image in {uri}"):
        load_dataset(make_job(*archive))
    skipping = make_job(*archive, "data.bad_images=skip")
    assert len(load_dataset(skipping)) == 399

    def unplugged(remote, name):
        raise OSError("unplugged")

    put(uri, "scans/0-left.png", b"new")
    monkeypatch.setattr(Remote, "read", unplugged)
    with pytest.raises(RunError, match="unplugged"):
        load_dataset(skipping)


def test_a_copy_of_a_folder_follows_it_by_the_object(uri, asked):
    for name in ("kept", "changed", "old/gone"):
        put(uri, name, b"one")
    copy = local_path(uri)
    put(uri, "changed", b"other")
    Remote.at(uri).delete("old/gone")
    assert local_path(uri) == copy and list_cache()["kinds"]["fetched"]["entries"] == 1
    assert {path.name: path.read_bytes() for path in copy.iterdir()} == {"kept": b"one", "changed": b"other"}
    assert asked == {"kept": 1, "changed": 2, "old/gone": 1}


def test_a_node_that_is_set_up_otherwise_does_not_ask(uri, monkeypatch):
    put(uri, "scan.png", b"one")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    sent = pickle.dumps(ObjectFolder(uri))
    assert pickle.loads(sent).is_within_reach()
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr(Remote, "at", lambda _: pytest.fail("it asked"))
    assert not pickle.loads(sent).is_within_reach()
