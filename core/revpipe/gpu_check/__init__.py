"""`make gpu-check`: what a machine with GPUs should answer first.

`cases.py` lists the questions, and `runner.py` puts them to processes that run `rank.py`. The answers come
from `machine.py`, `bits.py`, `memory.py` and `speed.py`, and `report.py` writes them down.
"""
