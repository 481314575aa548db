"""Python imports this as it starts. The pretend GPU is installed once the process has torch."""

import sys
from importlib.machinery import PathFinder


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            sys.meta_path.remove(self)
            from tests import pretend_gpu

            pretend_gpu.install()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _AfterTorch())
