"""Plans and sweeps replace a file whole, and leave alone who may read it."""

import os
import resource
import signal
import stat

import pytest

import shardplan as sp
from tests.helpers import shaped


@pytest.fixture(scope="module", params=["plan", "sweep"])
def save(request):
    sweep = sp.sweep(lambda n: (sp.jit(lambda x: 2 * x, mesh={"x": n}), (shaped(8),)), n=[1, 2])
    return sweep.best.plan.save if request.param == "plan" else sweep.to_csv


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_text("yesterday")
    return tmp_path / "old"


def test_a_write_that_stops_halfway_leaves_the_old_file(save, old):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(sp.ShardplanError, match="File too large"):
            save(old)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert old.read_text() == "yesterday" and list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_mode_is_kept_also_through_a_link(save, old, mode):
    old.chmod(mode)
    (link := old.with_name("link")).symlink_to(old.name)
    save(link)
    assert link.is_symlink() and old.read_text() != "yesterday"
    assert stat.S_IMODE(old.stat().st_mode) == mode


def test_a_new_file_gets_the_usual_mode_also_through_a_link(save, old):
    (link := old.with_name("link")).symlink_to("new")
    save(link)
    assert link.is_symlink() and old.with_name("new").stat().st_mode == old.stat().st_mode


def test_a_read_only_file_is_refused(save, old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # chmod would not stop root
    with pytest.raises(sp.ShardplanError, match="Permission denied"):
        save(old)
    assert old.read_text() == "yesterday"


def test_a_pipe_is_written_and_not_replaced(save, old):
    save(old)
    os.mkfifo(pipe := old.with_name("pipe"))
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save(pipe)
        assert reader.read() == old.read_bytes() and pipe.is_fifo()


def test_what_is_no_file_is_refused(save, tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path, loop, tmp_path / "missing" / "file", "a\0b", 3):
        with pytest.raises(sp.ShardplanError):
            save(path)
    assert list(tmp_path.iterdir()) == [loop]
