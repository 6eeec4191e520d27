"""Ships the two header trees inside the package, where NVRTC finds them at run time."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithHeaders(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # an editable install reads the checkout's own headers
            return
        include = Path(self.build_lib, "fa3", "include")
        shutil.rmtree(include, ignore_errors=True)
        for tree in ("hopper", "csrc"):
            shutil.copytree(tree, include / tree)


setup(
    packages=find_packages("python"),
    package_dir={"": "python"},
    package_data={"fa3": ["py.typed"]},
    cmdclass={"build_py": BuildWithHeaders},
)
