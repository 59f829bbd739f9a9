"""The two build steps that pyproject.toml cannot express."""

import os
import sys

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

WATCH_HOOK = "trainlaunch-watch.pth"
# For LD_PRELOAD, never imported. Optional, so that no compiler is needed.
LIBRARIES = [
    Extension(
        f"trainlaunch.inject.{name}",
        [f"src/trainlaunch/inject/{name}.c"],
        libraries=needed,
        optional=True,
    )
    for name, needed in {"hostname": [], "shield": ["dl", "pthread"]}.items()
]


class BuildWithHook(build_py):
    """Python reads .pth files only at the top of site-packages, outside any package."""

    def run(self):
        super().run()
        self.mkpath(self.build_lib)
        self.copy_file(os.path.join("src", WATCH_HOOK), os.path.join(self.build_lib, WATCH_HOOK))


setup(
    cmdclass={"build_py": BuildWithHook},
    ext_modules=LIBRARIES if sys.platform == "linux" else [],
)
