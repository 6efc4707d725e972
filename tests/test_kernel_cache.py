"""The cache of compiled code, which extends Numba's through its private parts."""

import errno
import importlib
import sys

import pytest
from numba.core.caching import IndexDataCacheFile

CALLER = """
from callee import offset
from sb3_double_dueling.common.jit import entry_point

@entry_point
def add(x):
    return x + offset()
"""


@pytest.fixture
def add_after_edit(tmp_path, monkeypatch):
    """Writes the kernel that `add` calls, and imports both as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "caller.py").write_text(CALLER)

    def load(offset):
        source = f"from sb3_double_dueling.common.jit import kernel\n@kernel\ndef offset():\n    return {offset}\n"
        (tmp_path / "callee.py").write_text(source)
        importlib.invalidate_caches()
        for name in ("caller", "callee"):
            sys.modules.pop(name, None)
        return importlib.import_module("caller").add

    return load


def test_it_is_used_until_a_called_kernel_changes(add_after_edit):
    assert add_after_edit(1)(10) == 11
    again = add_after_edit(1)
    assert again(10) == 11 and again.stats.cache_hits
    assert add_after_edit(2)(10) == 12


def test_a_full_disk_neither_stops_a_run_nor_brings_old_code_back(add_after_edit, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    add_after_edit(1)(10)
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", fail)
        assert add_after_edit(2)(10) == 12
    assert add_after_edit(2)(10) == 12


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_an_emptied_file_is_written_again(add_after_edit, tmp_path, suffix):
    add_after_edit(1)(10)
    next(tmp_path.rglob(f"*.{suffix}")).write_bytes(b"")
    assert add_after_edit(1)(10) == 11
    again = add_after_edit(1)
    assert again(10) == 11 and again.stats.cache_hits
