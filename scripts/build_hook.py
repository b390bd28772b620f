"""Compiles the modules that pyproject.toml lists into each wheel, with mypyc, where there is a C compiler.

`CAPQ_BUILD=plain` skips that. With `CAPQ_BUILD=compiled`, a wheel that cannot be compiled is an error.
"""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "capq"  # All the code is in one library, and each module is a stub that loads it.
# Of other packages, only msgspec's annotations are installed for a build. So a new version of one of the
# others cannot change the code, or fail the build.
MYPY_FLAGS = ["--config-file=", "--explicit-package-bases", "--ignore-missing-imports"]


class CompileHook(BuildHookInterface):
    def dependencies(self):
        return self.config["requires"] if _compiles() else []

    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable" or not _compiles():
            return
        try:
            built = compile_modules(self._modules(), self.config["roots"], Path(self._folder.name))
        except (Exception, SystemExit) as error:
            if os.environ.get("CAPQ_BUILD") == "compiled":
                raise
            self.app.display_warning(f"Compiling failed, so this is capq's plain form: {error}")
        else:
            build_data.update(pure_python=False, infer_tag=True)
            build_data["force_include"].update(built)

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()

    def _modules(self):
        def matching(patterns):
            return {path for pattern in patterns for path in Path().glob(pattern)}

        return sorted(matching(self.config["modules"]) - matching(self.config["except"]))


def compile_modules(modules, roots, folder):
    """Gives the path of each binary, with its path in the wheel. It uses every core."""
    importlib.import_module("setuptools")  # It brings distutils, which Python no longer has.
    from distutils import ccompiler
    from distutils.sysconfig import customize_compiler

    from mypyc.build import mypycify

    os.environ["MYPYPATH"] = os.pathsep.join(roots)
    extensions = mypycify(
        [*MYPY_FLAGS, f"--cache-dir={os.devnull}", *map(str, modules)],
        opt_level="2",
        debug_level="0",
        multi_file=True,
        group_name=LIBRARY,
        target_dir=str(folder),
    )
    compiler = ccompiler.new_compiler()
    customize_compiler(compiler)
    compiler.add_include_dir(sysconfig.get_path("include"))

    def compile_one(source, extension):
        flags = [*extension.extra_compile_args, "-w"]  # A newer compiler's warnings must fail no install.
        return compiler.compile([source], str(folder), None, extension.include_dirs, extra_postargs=flags)[0]

    built = {}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        jobs = [[threads.submit(compile_one, source, each) for source in each.sources] for each in extensions]
        for extension, objects in zip(extensions, jobs, strict=True):
            name = extension.name.replace(".", "/") + sysconfig.get_config_var("EXT_SUFFIX")
            compiler.link_shared_object([each.result() for each in objects], str(folder / name))
            built[str(folder / name)] = name
    return built


def _compiles():
    wanted = os.environ.get("CAPQ_BUILD", "")
    if wanted not in ("", "plain", "compiled"):
        sys.exit(f"CAPQ_BUILD must be `plain` or `compiled`, not {wanted!r}")
    return wanted == "compiled" or (wanted != "plain" and _has_compiler())


def _has_compiler():
    """Tries it out, since a machine may have a compiler but not Python's headers."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    command = [*compiler, "-fsyntax-only", "-I", sysconfig.get_path("include"), "-xc", "-"]
    try:
        return subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode == 0
    except OSError:
        return False
