"""Importing and compiling kernels leave process-wide settings unchanged."""

import os
import subprocess
import sys

import numba
import pytest
from numba.core import event

from ngvmc_cli.backends.cpu.kernels import compiler


def increment(value):
    return value + 1


def test_import_leaves_environment_unchanged():
    script = "import os, ngvmc_cli.backends.cpu.kernels.simd; assert 'NUMBA_OPT' not in os.environ"
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_OPT"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_compilation_restores_numba_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "get_cache_directory", lambda: tmp_path)
    expected, directories = (numba.config.OPT, numba.config.CACHE_DIR), []

    class DirectoryRecorder(event.RecordingListener):
        def on_start(self, _):
            directories.append(numba.config.CACHE_DIR)

    function = compiler.kernel(increment)
    with event.install_listener("numba:compile", DirectoryRecorder()):
        assert function(1) == 2
    with pytest.raises(numba.TypingError):
        function(None)
    assert directories[0].startswith(str(tmp_path)) and list(tmp_path.rglob("*.nbi"))
    assert expected == (numba.config.OPT, numba.config.CACHE_DIR)
