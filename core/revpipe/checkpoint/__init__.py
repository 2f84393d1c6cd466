"""Checkpoints that do not depend on the cut, are whole or absent, and run no code when loaded.

A checkpoint is a folder. Tensors are in torch.distributed.checkpoint's format, under their names in
the uncut model. `state.pt` has the small rest, and `checkpoint.json` the version and each file's digest.
"""
