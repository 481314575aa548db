"""The stages of a job, the store that keeps their results, and the folder that shows them.

`files`, `progress`, `store`, `folder`, `scores` and `training` serve any command. `stages` and
`job` are those of `s4ext run`, and `commands` runs one stage on its own.
"""
