"""Builds the kernels. The metadata is in pyproject.toml."""

import os
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildKernels(build_ext):
    """The library is plain C++, loaded with ctypes: it links neither Python nor torch."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        # Relative, because make cannot take a path with spaces in it.
        out = "../build/kernels"
        subprocess.run(["make", "-C", "kernels", f"-j{os.cpu_count()}", f"OUT={out}"], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(f"kernels/{out}/libkernels.so", str(target))


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[
        *find_packages(include=["hijacks*", "hw_plugin*"]),
        "hw_plugin_tools",
        *(f"hw_plugin_tools.{name}" for name in find_packages("tools")),
    ],
    ext_modules=[Extension("hw_plugin.native.libkernels", sources=[])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
