import ctypes
import shutil

import pytest

from fairray.storage.files import atomically


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_is_replaced_before_anything_is_deleted(tmp_path, monkeypatch, can_swap):
    def remove(path, remove=shutil.rmtree):
        in_place.append([file.name for file in (tmp_path / "model").iterdir()])
        remove(path)

    in_place = []
    monkeypatch.setattr(shutil, "rmtree", remove)
    if not can_swap:
        monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    for name in ("old", "new"):
        with atomically(tmp_path / "model") as scratch:
            scratch.mkdir()
            (scratch / name).touch()
    assert in_place == [["new"]] and [path.name for path in tmp_path.rglob("*")] == ["model", "new"]
