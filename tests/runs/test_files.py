import os

import pytest

from pcformer.errors import UserError
from pcformer.runs.files import claim_outputs, remove_partials, replacing, require_not_input, write_text


def test_a_private_file_is_never_readable_by_others_and_stays_private(tmp_path):
    path = tmp_path / "chats"
    path.touch(0o644)
    with replacing(path, private=True) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
    write_text(path, "rewritten")
    assert path.stat().st_mode & 0o777 == 0o600


def test_partial_files_of_dead_writers_are_removed_and_those_of_live_ones_kept(tmp_path):
    others = {"a.txt.notes.partial", "b.txt.7.partial"}
    for name in "a.txt.7.partial", *others:
        (tmp_path / name).touch()
    with replacing(tmp_path / "a.txt") as file:
        remove_partials(tmp_path / "a.txt")
        file.write(b"whole")
    assert {path.name for path in tmp_path.iterdir()} == {"a.txt", *others}
    assert (tmp_path / "a.txt").read_text() == "whole"


def test_an_input_is_recognised_under_any_name(tmp_path):
    data = tmp_path / "data" / "rows.csv"
    write_text(data, "rows")
    (tmp_path / "soft").symlink_to(data)
    (tmp_path / "hard").hardlink_to(data)
    for source in data, tmp_path / "soft", tmp_path / "hard", data.parent, f"{data.parent}/../data/rows.csv":
        with pytest.raises(UserError, match="is an input"):
            require_not_input(data, [None, "owner/model", source])
    write_text(tmp_path / "other", "rows")
    require_not_input(tmp_path / "other", [data, data.parent])


def test_only_files_that_an_earlier_claim_listed_may_be_replaced(tmp_path):
    for _ in range(2):
        claim_outputs(tmp_path, ["table.csv"])
        write_text(tmp_path / "table.csv", "ours")
    (tmp_path / "notes.csv").write_text("theirs")
    for adopt in False, True:
        with pytest.raises(UserError, match=r"did not write .*notes\.csv"):
            claim_outputs(tmp_path, ["table.csv", "notes.csv"], adopt=adopt)
    with pytest.raises(UserError, match="is an input"):
        claim_outputs(tmp_path, ["table.csv"], [tmp_path / "table.csv"])


def test_a_folder_from_before_manifests_is_adopted(tmp_path):
    (tmp_path / "table.csv").write_text("ours")
    with pytest.raises(UserError, match="did not write"):
        claim_outputs(tmp_path, ["table.csv"])
    claim_outputs(tmp_path, ["table.csv"], adopt=True)
    claim_outputs(tmp_path, ["table.csv"])
