"""Python imports this as it starts."""

from importlib import import_module

from after_import import after_import

after_import("torch", lambda: import_module("tests.pretend_gpu").install())
