"""Modules, functions and control flow, written as IR text, which is the quickest form to produce."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxops.codegen.values import I64, Pointer, Value, literal, minimum, type_name

# A count or an index: an int where it is known while generating, or else a value.
Index = Any
Update = Callable[[Index, Any], list[Value]]  # from an index and a state to the next state


class Module:
    def __init__(self, *, native_bfloat16: bool = False) -> None:
        self.native_bfloat16 = native_bfloat16
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def function(self, name: str, *parameters: np.dtype | None, returns: str = "void") -> Function:
        """Starts a function. None stands for a pointer parameter."""
        self.functions.append(Function(self, name, parameters, returns))
        return self.functions[-1]

    def __str__(self) -> str:
        defined = {function.name for function in self.functions}
        declared = (text for name, text in self.declarations.items() if name not in defined)
        return "\n".join((*declared, *map(str, self.functions)))


class Function:
    """The function being written. `for i in code.range(n)` runs its body once, and emits a loop."""

    def __init__(
        self, module: Module, name: str, parameters: Sequence[np.dtype | None], returns: str
    ) -> None:
        self.module, self.name, self.returns = module, name, returns
        self.parameters: list[Any] = [
            Pointer(self, f"%p{index}") if dtype is None else Value(self, f"%p{index}", dtype)
            for index, dtype in enumerate(parameters)
        ]
        self.linkage, self.attributes = "external", "nounwind"
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        header = f"define {self.linkage} {self.returns} @{self.name}({', '.join(map(str, self.parameters))})"
        end = "ret void" if self.returns.endswith("void") else f"ret {self.returns} zeroinitializer"
        return "\n".join((f"{header} {self.attributes} {{", *self._entry, *self._lines, end, "}"))

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Code written in this block goes to the start of the function."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    def constant(self, number: Any, dtype: np.dtype = I64, lanes: int | None = None) -> Value:
        text = literal(number, dtype)
        value = Value(self, text if lanes is None else f"splat ({type_name(dtype)} {text})", dtype, lanes)
        value.known = number
        return value

    def vector(self, numbers: Iterable[Any], dtype: np.dtype) -> Value:
        elements = [f"{type_name(dtype)} {literal(number, dtype)}" for number in numbers]
        return Value(self, f"<{', '.join(elements)}>", dtype, len(elements))

    def value(self, index: Index, dtype: np.dtype = I64) -> Value:
        return index if isinstance(index, Value) else self.constant(index, dtype)

    def pointer(self, address: Value) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address} to ptr"))

    def stack(self, dtype: np.dtype, count: int) -> Pointer:
        with self.at_entry():
            return Pointer(self, self.assign(f"alloca i8, i32 {count * dtype.itemsize}, align 64"), dtype)

    def variable(self, initial: Value) -> Variable:
        return Variable(initial)

    def call(self, callee: str | Pointer, *arguments: Value | Pointer, like: Any = None) -> Any:
        """Calls by name or address. The result has the type of `like`; None means void."""
        returns = "void" if like is None else like.type
        if isinstance(callee, str):
            types = ", ".join(argument.type for argument in arguments)
            self.module.declarations[callee] = f"declare {returns} @{callee}({types})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {returns} {name}({', '.join(map(str, arguments))})"
        if like is None:
            return self.emit(text)
        return Pointer(self, self.assign(text)) if isinstance(like, Pointer) else like.derive(text)

    def call_shared(self, name: str, body: Callable[..., Value], *arguments: Value) -> Value:
        """`body(*arguments)`, as a call to the module's one copy of it. All values have one type."""
        first = arguments[0]
        name = f"{name}.{first.lanes}.{first.dtype}"
        if name not in self.module.declarations:
            shared = self.module.function(name, returns=first.type)
            shared.linkage, shared.attributes = "internal", f"{self.attributes} noinline"
            shared.parameters = [
                Value(shared, f"%p{n}", first.dtype, first.lanes) for n in range(len(arguments))
            ]
            shared.leave(body(*shared.parameters))
        return self.call(name, *arguments, like=first)

    def leave(self, result: Value) -> None:
        self.emit(f"ret {result}")
        self.emit(f"{self._label()}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._label(), self._label()
        self.emit(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. The block receives `go_on(condition)`, which ends the loop on a false one."""
        top, after = self._label(), self._label()

        def go_on(condition: Value) -> None:
            rest = self._label()
            self.emit(f"br {condition}, label %{rest}, label %{after}\n{rest}:")

        self.emit(f"br label %{top}\n{top}:")
        yield go_on
        self.emit(f"br label %{top}\n{after}:")

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """A loop that runs at least once, which lets LLVM hoist loads out of it."""
        dtype = next((each.dtype for each in (start, stop) if isinstance(each, Value)), I64)
        counter = self.variable(self.value(start, dtype))
        with self.repeat() as go_on:
            index = counter.value
            yield index
            counter.value = following = index + step
            go_on(following < stop)

    def nested(self, ranges: Sequence[Sequence[Index]]) -> Iterator[list[Value]]:
        """Loops within each other. Each entry of `ranges` has the arguments of `range`."""
        if not ranges:
            yield []
            return
        for index in self.range(*ranges[0]):
            for inner in self.nested(ranges[1:]):
                yield [index, *inner]

    def blocks(self, start: Index, count: Index, size: int) -> Iterator[Index]:
        """The starts of whole blocks that cover `count >= size` items. The last may overlap its neighbour."""
        if isinstance(count, int) and count <= 2 * size:
            yield from (start + offset for offset in sorted({0, count - size}))
            return
        last = start + count - size
        for index in self.range(start, start + count, size):
            yield minimum(index, last)

    def fold(self, count: Index, step: Update) -> list[Value]:
        """`state = step(i, state)` for each i below `count`, from None. An int count is unrolled."""
        state = step(0, None)
        if isinstance(count, int):
            for index in range(1, count):
                state = step(index, state)
            return state
        return self.carry(1, count, state, step)  # so a count that is a value must be at least 2

    def carry(self, start: Index, stop: Index, state: Sequence[Value], step: Update) -> list[Value]:
        """`state = step(i, state)` in a loop over `range(start, stop)`."""
        variables = [self.variable(value) for value in state]
        for index in self.range(start, stop):
            state = step(index, [variable.value for variable in variables])
            for variable, value in zip(variables, state, strict=True):
                variable.value = value
        return [variable.value for variable in variables]

    def _label(self) -> str:
        return f"b{next(self._numbers)}"


class Variable:
    """A value that can change, to carry it around a loop or out of a branch."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        with initial.code.at_entry():
            self._slot = initial.code.assign(f"alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> Value:
        return self._initial.derive(f"load {self._initial.type}, ptr {self._slot}")

    @value.setter
    def value(self, value: Value) -> None:
        value.code.emit(f"store {value}, ptr {self._slot}")
