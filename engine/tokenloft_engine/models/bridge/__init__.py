"""Runs a model of transformers that has no family of ours, on our packed tokens, paged attention and kernels.

`reading` loads it, and `survey` watches one pass of it as it is, which is also the reference for `selfcheck`. Then
`weights`, `attention` and `recurrent` take over those parts of its modules. `decoder` and `encoder` make the result a
Model, and `vision` gives it images.
"""
