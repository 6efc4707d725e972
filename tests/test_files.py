import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from test_zoo_helpers import SHORT, train
from toys import small, weights

from sb3_double_dueling import DoubleDQN, latest_checkpoint
from sb3_double_dueling.storage.files import remove_partial_files


@pytest.mark.parametrize(("method", "name"), [("save", "old.zip"), ("save_replay_buffer", "old.pkl")])
def test_a_read_only_file_is_not_replaced(tmp_path, method, name):
    (tmp_path / name).write_text("precious")
    (tmp_path / name).chmod(0o444)
    with pytest.raises(PermissionError, match=name):
        getattr(small(), method)(tmp_path / "old")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


@pytest.mark.posix
def test_a_pipe_is_written_through(tmp_path):
    pipe, model = tmp_path / "pipe.zip", small()
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        model.save(pipe)
    assert pipe.is_fifo()
    assert np.array_equal(weights(DoubleDQN.load(io.BytesIO(received.result()))), weights(model))


def refusing(code):
    return Mock(side_effect=OSError(code, os.strerror(code)))


@pytest.mark.parametrize("call", ["chmod", "fsync"])
def test_saving_twice_on_a_share_that_refuses_a_call(tmp_path, monkeypatch, call):
    monkeypatch.setattr(os, call, refusing(errno.ENOTSUP))
    for gamma in (0.5, 0.25):
        small(gamma=gamma).save(tmp_path / "model")
    assert DoubleDQN.load(tmp_path / "model").gamma == 0.25


def test_a_save_that_does_not_reach_the_disk_replaces_nothing(tmp_path, monkeypatch):
    (tmp_path / "model.zip").write_text("precious")
    monkeypatch.setattr(os, "fsync", refusing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        small().save(tmp_path / "model")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


@pytest.mark.posix
def test_a_run_writes_checkpoints_on_a_share_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", refusing(errno.ENOLCK))
    with pytest.warns(UserWarning, match="without locks"):
        run = train(tmp_path, *SHORT, "--save-freq", 96)
    assert latest_checkpoint(run) == 96


@pytest.mark.parametrize("name", ["run", "run/", "lr0.001"])
def test_files_save_and_load_beside_a_folder_of_their_name(tmp_path, name):
    os.mkdir(path := f"{tmp_path}/{name}")
    model, other = small().learn(12), small(seed=1)
    model.save(path)
    model.save_replay_buffer(path)
    loaded = DoubleDQN.load(path)
    loaded.load_replay_buffer(tmp_path / name)
    assert (loaded.num_timesteps, loaded.replay_buffer.size()) == (12, 12)
    other.set_parameters(path)
    assert np.array_equal(weights(other), weights(model))


def test_only_our_partial_files_are_swept(tmp_path):
    for name in (".model.zip.0123abcd.partial", ".download.iso.partial"):
        (tmp_path / name).touch()
    remove_partial_files(tmp_path)
    assert os.listdir(tmp_path) == [".download.iso.partial"]
