"""Copying a run's files from its node, with plain calls in place of Ray's."""

import runpy
import sys
from types import SimpleNamespace

import pytest

from sb3_double_dueling import study
from sb3_double_dueling.study.running.events import Event


class Remote:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self.target, name))


@pytest.fixture
def node_and_worker(monkeypatch):
    errors = SimpleNamespace(RayError=ConnectionError)
    ray = SimpleNamespace(get=lambda value, timeout=None: value, kill=lambda node: None, exceptions=errors)
    monkeypatch.setitem(sys.modules, "ray", ray)
    cluster = runpy.run_path(f"{study.__path__[0]}/running/cluster.py")
    node = cluster["_Node"]()
    worker = cluster["RayWorker"](SimpleNamespace(remote=lambda: Remote(node)))
    yield node, worker
    worker.close()


def test_a_fetch_changes_only_the_files_that_the_run_changed(tmp_path, node_and_worker):
    node, worker = node_and_worker

    def train(job):
        (node._folder / "old_checkpoint.zip").unlink()
        node.append("new_checkpoint.zip", b"new")
        node.append("run.log", b" second")
        (tmp_path / "notes.txt").write_text("edited meanwhile")
        (tmp_path / "plot.png").write_text("added meanwhile")
        return Event(0.5, saved=True)

    node.start = train
    for name in ("old_checkpoint.zip", "notes.txt", "run.log"):
        (tmp_path / name).write_text("first")
    worker.start(b"", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.name != "run.json"} == {
        "new_checkpoint.zip": "new",
        "run.log": "first second",
        "notes.txt": "edited meanwhile",
        "plot.png": "added meanwhile",
    }


def test_closing_a_worker_leaves_the_files_that_it_had_fetched(tmp_path, node_and_worker):
    node, worker = node_and_worker

    def interrupted(go_on):
        worker.close()
        return Event(1, is_last=True)

    node.start, node.answer = lambda job: Event(0.9, saved=True), interrupted
    (tmp_path / "agent.zip").write_text("trained")
    worker.start(b"", tmp_path)
    assert worker.answer(True).is_last
    assert (tmp_path / "agent.zip").read_text() == "trained"


def test_a_gpu_is_refused_on_ray(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    with pytest.raises(ValueError, match="reserve no GPU"):
        study.compare("CartPole-v1", ray_address="auto", device="cuda", out=tmp_path)
