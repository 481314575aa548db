"""The whole job: its config, its stages and its folder.

`import s4ext` passes through here for `load_model`, so this file must not import pydantic.
"""
