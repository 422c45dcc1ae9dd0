"""Builds the C++ extension with CMake and ninja. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        # pip's build environment moves between installs, which would leave a kept cache stale.
        Path(self.build_temp, "CMakeCache.txt").unlink(missing_ok=True)
        configure = [
            *("-S", str(Path(__file__).resolve().parent), "-B", self.build_temp, "-G", "Ninja"),
            f"-DCMAKE_BUILD_TYPE={os.environ.get('CMAKE_BUILD_TYPE') or 'Release'}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(ext_modules=[Extension("nf4fuse._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
