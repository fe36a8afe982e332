"""The order of writes, on a bucket in memory whose faults can be placed. tests/service has a real one."""

import io
import itertools
import json
from pathlib import Path

import pytest
from safetensors.numpy import save

from fairray import RunError, RunFolder, UserError
from fairray.storage.checkpoints import CheckpointStore, epoch_file, file_metadata, step_file
from fairray.storage.fetching import local_path
from fairray.storage.lease import Lease
from fairray.storage.locations import Remote
from fairray.storage.working_copy import for_writing
from tests.support import cut, wait_until, zeroed


@pytest.fixture
def on_node(tmp_path, monkeypatch):
    return lambda name: monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / name))


def train_until(folder, steps, status="running"):
    store = CheckpointStore(folder.checkpoint_folder)
    for step in range(store.latest().step + 1, steps + 1):
        folder.update_summary(status="running")
        folder.append_history({"kind": "step", "step": step, "epoch": 1})
        store.write(epoch_file(step), save({}, file_metadata({"epoch": step})))
        store.write(step_file(step), save({}, file_metadata({"step": step, "best_epoch": step})))
        store.prune()
    if status == "finished":
        folder.metrics_file.write_text("{}")
        folder.update_summary(status=status)


def fail_after(patch, writes):
    counter = itertools.count()

    def faulty(real, remote, name, *source):
        if not name.startswith(".") and next(counter) >= writes:
            raise OSError("unplugged")
        real(remote, name, *source)

    for method in ("write", "delete"):
        real = getattr(Remote, method)
        patch.setattr(Remote, method, lambda *arguments, real=real: faulty(real, *arguments))


@pytest.mark.parametrize("writes", range(11))
def test_wherever_an_upload_breaks_off_the_remote_run_can_be_resumed_and_nothing_is_lost(
    uri, on_node, writes, monkeypatch
):
    monkeypatch.setattr("fairray.storage.working_copy.INTERVAL_SECONDS", 60)
    on_node("first")
    with for_writing(uri) as folder:
        train_until(folder, 2)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match=r"unplugged.*is kept in"):
        fail_after(patch, writes)
        with for_writing(uri) as folder:
            train_until(folder, 5, "finished")

    seen = RunFolder(local_path(uri))
    step = CheckpointStore(seen.checkpoint_folder).latest().step
    assert 2 <= step <= len(seen.history())
    assert not seen.finished or (step == 5 and seen.metrics_file.exists())

    with for_writing(uri):
        pass
    on_node("second")
    with for_writing(uri) as folder:
        assert folder.finished and sorted(path.name for path in folder.checkpoint_folder.iterdir()) == [
            *map(epoch_file, (4, 5)),
            *map(step_file, (4, 5)),
        ]


@pytest.mark.parametrize("node", ["first", "second"])
def test_a_second_command_is_refused_while_the_first_lives(uri, on_node, node):
    on_node("first")
    with for_writing(uri):
        on_node(node)
        with pytest.raises(UserError, match="another command"), for_writing(uri):
            pass


def hand_lease_to(uri, holder):
    lease = {"holder": holder, "released": False, "pulse": ""}
    Remote.at(uri).write(".lease.json", io.BytesIO(json.dumps(lease).encode()))


def test_the_lease_of_a_dead_command_expires(uri):
    hand_lease_to(uri, "dead")
    with for_writing(uri) as folder:
        train_until(folder, 1)
    assert "run.json" in Remote.at(uri).files()


def test_a_command_whose_lease_was_taken_writes_no_more(uri, monkeypatch):
    leases, acquire = [], Lease.acquire
    monkeypatch.setattr(Lease, "acquire", lambda self, **known: leases.append(self) or acquire(self, **known))
    with pytest.raises(RunError, match="taken the folder over"), for_writing(uri) as folder:
        wait_until(lambda: hand_lease_to(uri, "other") or leases[0].lost)
        train_until(folder, 1)
    assert list(Remote.at(uri).files()) == [".lease.json"]


def test_a_folder_of_other_files_is_refused_untouched(uri):
    Remote.at(uri).write("thesis.pdf", io.BytesIO(b"precious"))
    with pytest.raises(UserError, match="not a fairray folder"), for_writing(uri):
        pass
    assert list(Remote.at(uri).files()) == ["thesis.pdf"]


def test_an_input_is_fetched_once_and_again_when_it_changes(uri):
    Remote.at(uri).write("rows.csv", io.BytesIO(b"one"))
    first = local_path(f"{uri}/rows.csv")
    identity = first.stat().st_ino
    assert (first.name, local_path(f"{uri}/rows.csv").stat().st_ino) == ("rows.csv", identity)
    Remote.at(uri).write("rows.csv", io.BytesIO(b"other"))
    assert (
        local_path(f"{uri}/rows.csv").read_bytes() == b"other" == (local_path(uri) / "rows.csv").read_bytes()
    )
    with pytest.raises(UserError, match="no such file"):
        local_path(f"{uri}/absent.csv")


def test_copies_from_a_bucket_are_closed_to_other_accounts(uri, on_node, tmp_path):
    on_node("node")
    (tmp_path / "node/fetched").mkdir(mode=0o755, parents=True)
    Remote.at(f"{uri}-images").write("scan.png", io.BytesIO(b"a patient"))
    with for_writing(uri) as folder:
        for copy in (local_path(f"{uri}-images"), folder.path):
            (top,) = (place for place in copy.parents if place.parent.name == "node")
            assert top.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("damage", [cut, zeroed, Path.unlink])
def test_a_damaged_copy_of_an_input_is_fetched_again(uri, damage):
    Remote.at(uri).write("rows.csv", io.BytesIO(content := b"a row\n" * 100))
    for fetch in (lambda: local_path(f"{uri}/rows.csv"), lambda: local_path(uri) / "rows.csv"):
        damage(fetch())
        assert fetch().read_bytes() == content


def test_what_a_node_never_sent_is_kept_when_another_has_taken_the_folder(
    uri, on_node, tmp_path, monkeypatch
):
    on_node("head")
    with monkeypatch.context() as patch, pytest.raises(RunError), for_writing(uri) as folder:
        fail_after(patch, 0)
        train_until(folder, 2, "finished")
    for node in ("laptop", "head"):
        on_node(node)
        with for_writing(uri):
            pass
    (kept,) = tmp_path.glob("head/runs/*-unsent-*")
    assert RunFolder(kept).finished
