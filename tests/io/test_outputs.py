import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from lowshot import InputError
from lowshot.io.atomic import atomic_write, check_writable, locked
from lowshot.io.predictions import write_csv
from lowshot.io.sources import open_data


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names_for(path):
    Path("hard").hardlink_to(path)
    Path("soft").symlink_to(path)
    return [path, "hard", "soft"]


def test_an_output_is_not_an_input_under_any_name():
    Path("data").touch()
    for name in names_for("data"):
        with pytest.raises(InputError, match="choose another name"):
            check_writable(name, None, "data")
    with pytest.raises(InputError, match="choose another name"):
        check_writable("new", "./new")


@pytest.mark.parametrize("used", ["set/train.csv", "set/images/a", "y.txt"])
def test_an_output_is_no_file_that_reading_used(used):
    Path("set/images").mkdir(parents=True)
    Path("set/images/a").touch()
    Path("set/train.csv").write_text("file,label\na,cat")
    Path("set/old.csv").write_text("item,label,probability\na,cat,1.0")
    Path("y.txt").write_text("dog")
    images = open_data("set", Path("y.txt"), need_labels=True)
    check_writable("set/old.csv", images, open_data(np.eye(2)), None)
    for name in names_for(used):
        with pytest.raises(InputError, match="choose another name"):
            check_writable(name, images)


def test_no_image_is_replaced_but_a_chart_by_a_chart():
    from matplotlib.figure import Figure

    Path("photo.PNG").write_bytes(b"photo")
    Path("link").symlink_to("photo.PNG")
    for _ in range(2):
        with atomic_write("chart.png", ending=".png") as stream:
            Figure((1, 1)).savefig(stream, format="png")
    for name, picture in (("photo.PNG", False), ("photo.PNG", True), ("link", False), ("chart.png", False)):
        with pytest.raises(InputError, match="is an image"), atomic_write(name, picture):
            pass
    assert Path("photo.PNG").read_bytes() == b"photo"


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    Path("out").write_text("old")

    def rows():
        yield "a", [("cat", 0.5)]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_csv("out", ["item", "label"], rows())
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out": "old"}


def test_changes_at_the_same_time_are_all_kept_and_leave_no_lock_file():
    Path("count").write_text("0")
    Path("link").symlink_to("count")

    def add_one(name):
        with locked(name):
            count = int(Path(name).read_text())
            time.sleep(0.01)
            with atomic_write(name) as stream:
                stream.write(str(count + 1).encode())

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, ["count", "link"] * 12))
    assert Path("count").read_text() == "24"
    assert sorted(path.name for path in Path().iterdir()) == ["count", "link"]


def test_text_stays_text_and_only_fractions_are_rounded():
    write_csv("out.csv", ["item", "label", "probability"], [("=a", 2.0, 0.75), ("b", -1, 1 / 3), ("broken", "", "")])
    expected = ["item,label,probability", "'=a,2.0,0.750000", "b,-1,0.333333", "broken,,"]
    assert Path("out.csv").read_text().splitlines() == expected


def test_the_next_write_removes_what_a_killed_one_left_but_not_what_a_living_one_holds():
    code = "import os; from lowshot.io.atomic import atomic_write\nwith atomic_write('out[1]'): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    assert len(list(Path().glob(".*.partial"))) == 1
    with atomic_write("out[1]") as first:
        with atomic_write("out[1]") as second:
            second.write(b"second")
        first.write(b"first")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out[1]": "first"}
