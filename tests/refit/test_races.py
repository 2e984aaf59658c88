"""Two writers at once, in a folder and on S3. Each race is forced by holding one writer at a chosen step."""

import errno
import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

import eigenfold
from eigenfold_core import upkeep
from eigenfold_core.errors import ResourceError, StoreError
from eigenfold_core.location import Bucket, locate
from eigenfold_core.store import Store
from refit.helpers import SMALL, current, moved, quick_versions, save, sheet

ROWS = sheet(600)


@pytest.fixture
def meanwhile(monkeypatch):
    """Has `action` run to its end just before the next call of a method."""

    def arrange(owner, method, action):
        original = getattr(owner, method)

        def interrupted(*arguments, **keywords):
            monkeypatch.setattr(owner, method, original)
            action()
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, method, interrupted)

    return arrange


@pytest.fixture
def before_the_pointer_moves(meanwhile, anywhere):
    """The writer has read the pointer and made up its mind."""
    return lambda action: meanwhile(type(locate(anywhere)), "create", action)


def assert_sound(store):
    for version in upkeep.list_versions(Store(store)):
        if version.state in ("current", "promoted", "damaged"):
            eigenfold.load(store, version.name)


def at_once(*actions):
    start = threading.Barrier(len(actions))
    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(lambda action: (start.wait(), action())[1], actions))


def test_no_promotion_is_lost(anywhere):
    names, store = quick_versions(anywhere, 7), Store(anywhere)
    for _ in names[1:]:
        upkeep.roll_back(store)
    pointers = at_once(*(lambda name=name: upkeep.promote(store, name) for name in names[1:]))
    in_order = [pointer.current for pointer in sorted(pointers, key=lambda pointer: pointer.number)]
    assert store.pointer().history == [names[0], *in_order] and sorted(in_order) == names[1:]


def test_a_version_promoted_during_a_prune_survives(anywhere, before_the_pointer_moves):
    old, _ = quick_versions(anywhere, 2)
    before_the_pointer_moves(lambda: upkeep.promote(Store(anywhere), old))
    upkeep.prune(Store(anywhere), keep=0)
    assert Store(anywhere).names() == [eigenfold.load(anywhere).version] == [old]


@pytest.mark.parametrize("command", ["promote", "rollback"])
def test_a_version_pruned_meanwhile_does_not_become_current(anywhere, before_the_pointer_moves, cli, command):
    old, new = quick_versions(anywhere, 2)
    before_the_pointer_moves(lambda: upkeep.prune(Store(anywhere), keep=0))
    assert cli(command, anywhere, *[old] * (command == "promote")).code == 1
    assert eigenfold.load(anywhere).version == new


def test_a_version_fitted_during_a_prune_survives(anywhere, before_the_pointer_moves):
    quick_versions(anywhere, 2)
    fitted = []
    before_the_pointer_moves(lambda: fitted.append(eigenfold.refit(anywhere, sheet(70))))
    upkeep.prune(Store(anywhere), keep=0)
    assert eigenfold.load(anywhere).version == fitted[0].version
    assert_sound(anywhere)


def test_a_rollback_during_a_refit_stands(anywhere, meanwhile):
    old, _ = quick_versions(anywhere, 2)
    meanwhile(Store, "commit", lambda: upkeep.roll_back(Store(anywhere)))
    with pytest.warns(eigenfold.HeldBackWarning, match=f"{old} became current"):
        eigenfold.refit(anywhere, sheet(70))
    assert current(anywhere) == old


@pytest.mark.parametrize("is_first", [True, False], ids=["first fits", "re-fits"])
def test_of_two_fits_on_different_inputs_the_slower_is_held_back(anywhere, meanwhile, is_first):
    if not is_first:
        eigenfold.fit(ROWS, anywhere, **SMALL)
    faster = []
    meanwhile(Store, "commit", lambda: faster.append(eigenfold.fit(ROWS[5:], anywhere, **SMALL)))
    with pytest.warns(eigenfold.HeldBackWarning, match="became current while"):
        slower = eigenfold.fit(ROWS[9:], anywhere, **SMALL)
    assert eigenfold.load(anywhere).version == faster[0].version
    assert eigenfold.load(anywhere, slower.version).report.rows == len(ROWS) - 9


@pytest.mark.parametrize("command", [["refit"], ["prune", "--unfinished"]], ids=" ".join)
def test_a_running_refit_turns_others_away(anywhere, tmp_path, meanwhile, cli, command):
    eigenfold.fit(save(tmp_path / "rows.zarr", ROWS), anywhere, **SMALL)
    save(tmp_path / "rows.zarr", ROWS[5:])
    others = []
    meanwhile(Store, "commit", lambda: others.append(cli(*command, anywhere)))
    assert eigenfold.refit(anywhere).version == eigenfold.load(anywhere).version
    assert others[0].code == 1 and "already running" in others[0].err
    assert not locate(anywhere).sizes("scratch")


@pytest.mark.filterwarnings("ignore::eigenfold.HeldBackWarning")
def test_refits_started_together_leave_one_new_current_version(anywhere, tmp_path):
    before = eigenfold.fit(save(tmp_path / "rows.zarr", ROWS), anywhere, **SMALL)
    save(tmp_path / "rows.zarr", ROWS[5:])

    def refit():
        try:
            return eigenfold.refit(anywhere).version
        except ResourceError as error:
            assert "already running" in str(error)

    versions = at_once(refit, refit, refit)
    assert current(anywhere) in versions
    assert len(Store(anywhere).pointer().history) == 2
    assert moved(eigenfold.load(anywhere).embedding, before.embedding[5:]) < 0.1


@pytest.mark.parametrize("step", ["commit", "promote"])
def test_a_refit_that_wakes_after_losing_its_lease_harms_nothing(s3, tmp_path, meanwhile, monkeypatch, step):
    monkeypatch.setattr(Bucket, "held", lambda _: nullcontext())
    eigenfold.fit(rows := save(tmp_path / "rows.zarr", ROWS), s3, **SMALL)
    save(rows, ROWS[5:])
    successor = []
    meanwhile(Store, step, lambda: successor.append(eigenfold.refit(s3, save(rows, ROWS[9:]))))
    with pytest.warns(eigenfold.HeldBackWarning):
        paused = eigenfold.refit(s3)
    assert paused.version != successor[0].version == current(s3)
    assert_sound(s3)


@pytest.mark.parametrize("prunes", [1, 2])
def test_a_draft_deleted_under_its_writer_is_not_promoted(store, tmp_path, meanwhile, prunes):
    served = quick_versions(store, 1)
    meanwhile(
        Store, "commit", lambda: [upkeep.prune(Store(store), 0, unfinished=True) for _ in range(prunes)]
    )
    with pytest.raises(StoreError):
        eigenfold.refit(store, sheet(70), scratch=str(tmp_path / "out of the prune's sight"))
    assert [eigenfold.load(store).version] == served


def test_the_lease_of_a_killed_fit_is_taken_over_by_one_only(s3, monkeypatch):
    monkeypatch.setenv("EIGENFOLD_LEASE_SECONDS", "1")
    locate(s3).write("lease/0000000000", b"the last beat")
    decided = threading.Barrier(3)

    def take():
        try:
            with locate(s3).held():
                decided.wait(120)
                return True
        except ResourceError:
            decided.wait(120)
            return False

    assert sorted(at_once(take, take, take)) == [False, False, True]
    assert not locate(s3).sizes()


def test_a_file_system_without_locks_still_turns_a_second_fit_away(store, meanwhile, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def fit():
        return eigenfold.fit(ROWS, store, method="pca", n_components=2)

    def second():
        with pytest.raises(ResourceError, match="already running"):
            fit()

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setenv("EIGENFOLD_LEASE_SECONDS", "5")
    meanwhile(Store, "commit", second)
    assert fit().version == eigenfold.load(store).version
    assert not locate(store).sizes("scratch")


def test_a_lock_that_its_last_holder_deleted_is_not_held(store, meanwhile):
    meanwhile(fcntl, "flock", locate(store).clear)
    with pytest.raises(ResourceError, match="already running"), locate(store).held():
        pass


def test_a_link_whose_answer_was_lost_rolls_back_only_once(store, monkeypatch):
    """NFS sends the request again, and then reports that the file exists."""
    names, link = quick_versions(store, 3), Path.hardlink_to

    def link_twice(*paths):
        monkeypatch.setattr(Path, "hardlink_to", link)
        link(*paths)
        link(*paths)

    monkeypatch.setattr(Path, "hardlink_to", link_twice)
    assert upkeep.roll_back(Store(store)).current == current(store) == names[1]
