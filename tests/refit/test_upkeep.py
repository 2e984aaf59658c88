"""versions, promote, rollback and prune."""

import json
import shutil

import pytest

import eigenfold
from eigenfold_core.store import Store
from refit.helpers import current, damage, files_of, folder_of, quick_versions, sheet
from scale.faults import at_message


def states(cli, store):
    return {entry["version"]: entry["state"] for entry in json.loads(cli("versions", store, "--json").out)}


def hold_back(store, seed=0):
    with pytest.warns(eigenfold.HeldBackWarning):
        return eigenfold.fit(sheet(50, seed), store, method="pca", n_components=1).version


def leave_draft(store):
    folder_of(store, name := Store.new_name()).write("embedding/c/0/0", b"part")
    return name


def test_versions_lists_each_state_oldest_first(anywhere, cli):
    names = [*quick_versions(anywhere, 4), hold_back(anywhere), leave_draft(anywhere)]
    damage(anywhere, names[0], "manifest.json")
    folder_of(anywhere, names[1]).clear()
    expected = ["damaged", "damaged", "promoted", "current", "held back", "unfinished"]
    assert list(states(cli, anywhere).items()) == list(zip(names, expected, strict=True))
    assert [line.split()[0] for line in cli("versions", anywhere).out.splitlines()] == names


def test_rollback_walks_back_and_promote_returns(anywhere, cli):
    names = quick_versions(anywhere, 3)
    assert [json.loads(cli("rollback", anywhere, "--json").out)["current"] for _ in range(2)] == names[1::-1]
    result = cli("rollback", anywhere)
    assert result.code == 1 and "no earlier version" in result.err and current(anywhere) == names[0]
    assert cli("promote", anywhere, names[2]).code == 0 and eigenfold.load(anywhere).version == names[2]
    assert cli("rollback", anywhere).code == 0 and current(anywhere) == names[0]


def test_rollback_skips_a_version_that_was_never_served(store, cli):
    first, _ = quick_versions(store, 1), hold_back(store)
    eigenfold.refit(store, sheet(60))
    cli("rollback", store)
    assert [current(store)] == first


@pytest.mark.parametrize("command", ["promote", "rollback"])
def test_a_damaged_version_cannot_become_current(store, cli, command):
    old, new = quick_versions(store, 2)
    damage(store, old, "embedding/c/0/0")
    result = cli(command, store, *[old] * (command == "promote"))
    assert result.code == 1 and old in result.err and current(store) == new


@pytest.mark.parametrize("name", ["20200101T000000Z-000000", "../..", "latest", "", "a draft"])
def test_only_a_finished_version_can_be_promoted(store, cli, name):
    served = quick_versions(store, 1)
    result = cli("promote", store, leave_draft(store) if name == "a draft" else name)
    assert result.code == 1 and "has no version" in result.err and [current(store)] == served


@pytest.mark.parametrize(
    "arguments", [["versions"], ["rollback"], ["prune"], ["prune", "--unfinished"]], ids=str
)
def test_a_mistyped_store_is_an_error_and_is_not_created(store, cli, arguments):
    assert cli(*arguments, store).code == 1 and not store.exists()


def test_prune_keeps_what_a_rollback_needs_and_the_newest_candidates(anywhere, cli):
    names = [*quick_versions(anywhere, 3), hold_back(anywhere), hold_back(anywhere, 1), leave_draft(anywhere)]
    assert json.loads(cli("prune", anywhere, "--keep", 1, "--json").out) == {"deleted": [names[0], names[3]]}
    assert list(states(cli, anywhere)) == [names[1], names[2], names[4], names[5]]
    assert not folder_of(anywhere, names[0]).sizes()
    assert cli("rollback", anywhere).code == 0 and eigenfold.load(anywhere).version == names[1]
    assert cli("rollback", anywhere).code == cli("promote", anywhere, names[0]).code == 1


def test_prune_never_deletes_the_current_version_however_old(anywhere, cli):
    names, _ = quick_versions(anywhere, 3), leave_draft(anywhere)
    Store(anywhere).location.write("scratch/fit-0123456789abcdef/journal.json", b"{}")
    cli("promote", anywhere, names[0])
    assert cli("prune", anywhere, "--keep", 0, "--unfinished").code == 0
    assert states(cli, anywhere) == {names[0]: "current"} and eigenfold.load(anywhere).version == names[0]
    assert not Store(anywhere).location.sizes("scratch")


def test_a_prune_with_nothing_to_do_writes_nothing(store, cli):
    quick_versions(store, 2)
    before = files_of(store)
    assert "No version to delete" in cli("prune", store).out and files_of(store) == before


@pytest.mark.parametrize("lost", ["manifest.json", "projector/axes/c/0/0"])
def test_prune_spares_everything_while_the_current_version_is_damaged(store, cli, lost):
    folder_of(store, quick_versions(store, 2)[-1]).remove(lost)
    before, result = files_of(store), cli("prune", store, "--keep", 0, "--unfinished")
    assert result.code == 1 and "roll back" in result.err and files_of(store) == before


def test_prune_spares_everything_while_the_current_version_fails_a_checksum(store, cli):
    damage(store, quick_versions(store, 2)[-1], "projector/axes/c/0/0")
    before, result = files_of(store), cli("prune", store, "--keep", 0)
    assert result.code == 1 and "roll back" in result.err and files_of(store) == before


@pytest.mark.parametrize("is_a_store", [True, False])
def test_prune_leaves_the_users_own_scratch_alone(store, cli, is_a_store):
    quick_versions(store, int(is_a_store))
    for key in ("thesis/chapter.tex", "fit-results/table.csv", "notes.txt"):
        Store(store).location.write(f"scratch/{key}", b"mine")
    before = files_of(store)
    assert cli("prune", store, "--unfinished").code == (0 if is_a_store else 1)
    assert files_of(store) == before


def test_prune_deletes_what_an_abandoned_first_fit_left(store, cli):
    with pytest.raises(ZeroDivisionError), at_message("write: started", lambda: 1 / 0):
        quick_versions(store, 1)
    assert list(store.glob("scratch/*"))
    assert cli("prune", store, "--unfinished").code == 0
    assert not (store / "scratch").exists() and Store(store).names() == []


def test_a_promotion_follows_a_pointer_that_was_copied_by_hand(store, cli):
    old, new = quick_versions(store, 2)
    (store / "promotions/0000000001.json").rename(store / "promotions/0000000007.json")
    (store / "promotions/0000000002.json").unlink()
    assert current(store) == old
    assert cli("promote", store, new).code == 0 and current(store) == new


def test_prune_spares_the_versions_of_a_store_that_lost_its_promotions(store, cli):
    names = quick_versions(store, 2)
    shutil.rmtree(store / "promotions")
    cli("prune", store, "--keep", 0)
    assert Store(store).names() == names


def test_a_killed_prune_is_finished_by_the_next(store, cli, monkeypatch):
    old, new = quick_versions(store, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(folder_of(store, old)), "clear", lambda *_: 1 / 0)
        cli("prune", store, "--keep", 0)
    assert cli("promote", store, old).code == 1
    cli("prune", store)
    assert Store(store).names() == [new]
