import os

import pytest

from fusedformer.files import replacing


def test_two_writers_do_not_share_a_partial_file(tmp_path):
    path = tmp_path / "weights"
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert path.read_text() == "first"
    assert os.listdir(tmp_path) == ["weights"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "weights"
    path.write_text("old")
    with pytest.raises(UnicodeEncodeError), replacing(path) as partial:
        partial.write_text("né", encoding="ascii")
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["weights"]


def test_what_a_killed_writer_left_is_removed_later(tmp_path):
    left = tmp_path / ".run[1].0123.partial"
    left.touch()
    os.utime(left, (0, 0))
    with replacing(tmp_path / "run[1]") as partial:
        partial.touch()
    assert os.listdir(tmp_path) == ["run[1]"]
