"""The lock around torch's builds of C++ extensions."""

import multiprocessing
import os
from unittest import mock

import pytest
from torch.utils import cpp_extension

from powertrain.compat import kernel_builds


@pytest.mark.every_torch
@pytest.mark.timeout(60)
def test_a_job_killed_while_it_builds_a_kernel_holds_up_no_later_one(tmp_path):
    def build(compile_it):
        with kernel_builds.surviving_kills(), mock.patch(f"{cpp_extension.__name__}._run_ninja_build", compile_it):
            cpp_extension.load("kernel", [str(source)], build_directory=str(tmp_path), is_python_module=False)

    (source := tmp_path / "kernel.cpp").touch()
    with mock.patch.object(cpp_extension, "verify_ninja_availability"):
        killed = multiprocessing.get_context("fork").Process(target=build, args=[lambda *_, **__: os._exit(9)])
        killed.start()
        killed.join()
        assert killed.exitcode == 9 and (tmp_path / "lock").exists()
        with pytest.raises(ZeroDivisionError):
            build(lambda *_, **__: 1 / 0)
    if hasattr(cpp_extension, "FileBaton"):  # a later torch locks the file, whose being there holds up no one
        assert not (tmp_path / "lock").exists()
