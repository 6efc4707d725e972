import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toys import small, weights

from sb3_double_dueling import DoubleDQN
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


def test_saving_twice_on_a_share_that_refuses_chmod(tmp_path, monkeypatch):
    def chmod(*args, **options):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "chmod", chmod)
    for gamma in (0.5, 0.25):
        small(gamma=gamma).save(tmp_path / "model")
    assert DoubleDQN.load(tmp_path / "model").gamma == 0.25


def test_files_load_beside_a_folder_of_their_name(tmp_path):
    (tmp_path / "run").mkdir()
    model = small().learn(12)
    model.save(tmp_path / "run")
    model.save_replay_buffer(tmp_path / "run")
    loaded = DoubleDQN.load(str(tmp_path / "run"))
    loaded.load_replay_buffer(tmp_path / "run")
    assert (loaded.num_timesteps, loaded.replay_buffer.size()) == (12, 12)


def test_only_our_partial_files_are_swept(tmp_path):
    for name in (".model.zip.0123abcd.partial", ".download.iso.partial"):
        (tmp_path / name).touch()
    remove_partial_files(tmp_path)
    assert os.listdir(tmp_path) == [".download.iso.partial"]
