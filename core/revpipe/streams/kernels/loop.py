"""Builds a loop over the elements of tensors, and compiles it for this processor.

llvmlite brings LLVM in its wheel, so the machine needs no compiler. A loop compiles in a few hundredths of
a second, which leaves nothing worth caching on disk.
"""

import ctypes
from collections.abc import Callable, Sequence

import torch
from llvmlite import binding, ir

I16, I32, I64, F32, F64 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_FEATURES = binding.get_host_cpu_features()
if not _FEATURES.get("f16c", True):  # LLVM would call a conversion library that is not there
    raise ImportError("this x86 processor has no F16C instructions")
_STORAGE: dict[torch.dtype | None, ir.Type] = {
    torch.int32: I32,
    torch.float64: F64,
    torch.float32: F32,
    torch.bfloat16: I16,
    torch.float16: ir.HalfType(),
}


class Loop(ir.IRBuilder):
    """The body of `for i in range(begin, end)`, for operands of `dtypes`.

    The compiled function takes `begin`, `end`, a double `scalar`, the address of an int32 record, and the
    address of each operand. No operand that is written may overlap another.
    """

    def __init__(self, dtypes: Sequence[torch.dtype | None]) -> None:
        addresses = [ir.PointerType()] * (1 + len(dtypes))
        function = ir.Function(
            ir.Module(), ir.FunctionType(ir.VoidType(), [I64, I64, F64, *addresses]), "loop"
        )
        self._dtypes, self._entry = dtypes, function.append_basic_block()
        begin, self._end, self.scalar, self._record, *self._operands = function.args
        for address in (self._record, *self._operands):
            address.add_attribute("noalias")
        super().__init__(function.append_basic_block())
        self._index = self.phi(I64)
        self._index.add_incoming(begin, self._entry)

    def read(self, operand: int) -> ir.Value:
        """Return the operand's element i. Sixteen-bit floats are widened to fp32."""
        dtype = self._dtypes[operand]
        value = self.load(self._element(operand), typ=_STORAGE[dtype])
        if dtype == torch.bfloat16:
            return self.bitcast(self.shl(self.zext(value, I32), I32(16)), F32)
        return self.fpext(value, F32) if dtype == torch.float16 else value

    def write(self, operand: int, value: ir.Value) -> None:
        """Set the operand's element i. Sixteen-bit floats are rounded from fp32, ties to even."""
        dtype = self._dtypes[operand]
        if dtype == torch.bfloat16:
            bits = self.bitcast(value, I32)
            rounded = self.add(bits, self.add(self.and_(self.lshr(bits, I32(16)), I32(1)), I32(0x7FFF)))
            bits = self.select(self.fcmp_unordered("uno", value, value), I32(0x7FC00000), rounded)
            value = self.trunc(self.lshr(bits, I32(16)), I16)
        elif dtype == torch.float16:
            value = self.fptrunc(value, _STORAGE[dtype])
        self.store(value, self._element(operand))

    def reduce(self, slot: int, combine: Callable[[ir.Value, ir.Value], ir.Value], value: ir.Value) -> None:
        """Fold every element's `value` into that slot of the record."""
        address = self.gep(self._record, [I64(slot)], source_etype=I32)
        self.store(combine(self.load(address, typ=I32), value), address)

    def read_words(self, operand: int, count: int) -> ir.Value:
        """`count` int32s as a vector, from the i-th group of `scalar` such vectors in the operand.

        Which of its group is read follows no period, so that no column of a matrix is always passed over.
        """
        group = self.fptosi(self.scalar, I64)
        drawn = self.zext(self.mul(self.mul(self.position(), self.position()), I32(0x61C88647)), I64)
        place = self.add(self.mul(self._index, group), self.lshr(self.mul(drawn, group), I64(32)))
        start = self.mul(place, I64(count))
        address = self.gep(self._operands[operand], [start], source_etype=I32)
        return self.load(address, typ=ir.VectorType(I32, count), align=1)

    def sum_of(self, vector: ir.Value) -> ir.Value:
        name = f"llvm.vector.reduce.add.v{vector.type.count}i32"
        return self.call(ir.Function(self.module, ir.FunctionType(I32, [vector.type]), name), [vector])

    def position(self) -> ir.Value:
        """Return the low bits of i."""
        return self.trunc(self._index, I32)

    def maximum(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.select(self.icmp_signed(">", first, second), first, second)

    def rint(self, value: ir.Value) -> ir.Value:
        return self.call(self.module.declare_intrinsic("llvm.rint", [value.type]), [value])

    def to_float(self, value: ir.Value, kind: ir.Type) -> ir.Value:
        return self.sitofp(value, kind) if value.type == I32 else self.fptrunc(value, kind)

    def _element(self, operand: int) -> ir.Value:
        return self.gep(self._operands[operand], [self._index], source_etype=_STORAGE[self._dtypes[operand]])

    def compile(self) -> Callable[..., None]:
        """Close the loop, which runs at least once, and have LLVM vectorise it."""
        body, done = self.block, self.function.append_basic_block()
        following = self.add(self._index, I64(1))
        self._index.add_incoming(following, body)
        self.cbranch(self.icmp_signed("<", following, self._end), body, done)
        ir.IRBuilder(self._entry).branch(body)
        ir.IRBuilder(done).ret_void()

        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            binding.get_host_cpu_name(), _FEATURES.flatten(), jit=True
        )
        self.module.triple, self.module.data_layout = machine.triple, str(machine.target_data)
        module = binding.parse_assembly(str(self.module))
        module.verify()
        passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
        passes.getModulePassManager().run(module, passes)
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        addresses = [ctypes.c_void_p] * (1 + len(self._operands))
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_double, *addresses)
        function = signature(engine.get_function_address("loop"))
        function.engine = engine  # type: ignore[attr-defined]  # it owns the machine code
        return function
