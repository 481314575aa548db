"""Runs a function once a module is imported, so that other processes pay nothing."""

import sys
from importlib.machinery import PathFinder


class _Finder:
    def __init__(self, name, then):
        self._name, self._then = name, then

    def find_spec(self, name, path, target=None):
        if name != self._name or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_go_on(module):
            execute(module)
            sys.meta_path.remove(self)
            self._then()

        spec.loader.exec_module = execute_and_go_on
        return spec


def after_import(name, then):
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Finder(name, then))
