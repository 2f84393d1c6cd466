"""The Triton kernels compile for an H100 and an MI300, which needs neither. test_gpu.py runs them."""

import os

import pytest

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="the interpreter compiles nothing")

TARGETS = {"sm90": (("cuda", 90, 32), "cubin"), "gfx942": (("hip", "gfx942", 64), "hsaco")}


def compiled(kernel, target, **arguments):
    """Arguments that are strings give a type, and the others a constant."""
    from triton.backends.compiler import GPUTarget

    signature = {
        name: a if isinstance(a := arguments[name], str) else "constexpr" for name in kernel.arg_names
    }
    constants = {name: value for name, value in arguments.items() if not isinstance(value, str)}
    machine, binary = TARGETS[target]
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, GPUTarget(*machine)).asm[binary]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("floats", ["*fp64", "*fp32", "*bf16", "*fp16"])
def test_every_use_of_the_kernels_compiles(target, floats, tmp_path, monkeypatch):
    from revpipe.streams.kernels import gpu

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    ints, common = "*i32", {"size": "i32", "BLOCK": gpu.BLOCK}
    names = ("state", "update", "total", "decoded", "record", "SUBTRACT", "CHECKSUM")
    for use in (
        (ints, floats, ints, floats, ints, False, 2),  # add
        (None, floats, ints, None, ints, False, None),  # begin a sequence
        (ints, floats, None, None, ints, True, 3),  # subtract
        (ints, None, None, floats, None, False, None),  # decode
        (None, floats, None, None, ints, False, 3),  # fingerprint
    ):
        arguments = dict(zip(names, use, strict=True))
        assert compiled(gpu.couple_kernel, target, **arguments, SCALE=2.0**16, **common).startswith(
            b"\x7fELF"
        )
    if floats.endswith("16"):
        arguments = {"first": "*fp32", "second": "*fp32", "total": "*fp32", "cast": floats}
        assert compiled(gpu.add_and_cast_kernel, target, **arguments, **common).startswith(b"\x7fELF")
