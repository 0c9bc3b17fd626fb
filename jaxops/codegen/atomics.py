"""Atomic operations on 64-bit integers."""

from jaxops.codegen.values import BOOL, Pointer, Value


def load(address: Pointer) -> Value:
    return address.code.constant(0).derive(f"load atomic i64, {address} acquire, align 8")


def update(operation: str, address: Pointer, operand: Value | int) -> Value:
    """Applies "add", "and" or "xchg", and returns the value before."""
    value = address.code.value(operand)
    return value.derive(f"atomicrmw {operation} {address}, {value} acq_rel")


def add(counter: Pointer, amount: Value | int) -> Value:
    """Returns the value before."""
    return update("add", counter, amount)


def replace(address: Pointer, expected: int, new: Value | int) -> Value:
    """Stores `new` if `expected` is there, and returns whether it was."""
    code = address.code
    outcome = code.assign(f"cmpxchg {address}, i64 {expected}, {code.value(new)} acq_rel acquire")
    return code.constant(False, BOOL).derive(f"extractvalue {{i64, i1}} {outcome}, 1")
