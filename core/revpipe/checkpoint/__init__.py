"""Checkpoints that do not depend on the cut, are whole or absent, and run no code when loaded.

A checkpoint is a folder. The model's and the optimizers' tensors are in torch.distributed.checkpoint's
format, under their names in the uncut model. Each rank has a file for the rest of what it passed, and
`checkpoint.json` has the version and each file's digest.
"""
