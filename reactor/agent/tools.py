"""Tools: typed functions that a model may call."""

import ast
import dataclasses
import dis
import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Awaitable, Callable, Iterator
from types import SimpleNamespace
from typing import Annotated, Any, overload

import msgspec

from reactor.agent.context import RunContext
from reactor.agent.schema import read_docstring, schema_of
from reactor.core.codec import encode, to_model
from reactor.core.limits import is_amount
from reactor.errors import BuildError, ToolError, describe
from reactor.machine.types import name_of
from reactor.runtime.driver import is_async
from reactor.runtime.hooks import context_parameter
from reactor.runtime.verdicts import maybe_await
from reactor.suggestions import checks_keywords

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Tool:
    """A tool. `@tool` makes one from a function; make one directly to bring a schema of your own.

    Attributes:
        name: What the model calls it.
        description: What the model is told of it.
        parameters: The JSON Schema of its arguments.
        run: Called with the arguments and the `RunContext`. With none, the host runs the tool.
        timeout: Seconds that a call may take, in place of `Limits.tool_timeout`.
        idempotent: A call that a crash cut off may be started again.
        parallel: If false, it runs alone, in call order.
        validate: Called with the arguments before any hook is. It raises `ToolError` to refuse them.
        function: The function that it was made from. Calling the tool calls this.
    """

    name: str
    description: str = ""
    parameters: dict[str, Any] = dataclasses.field(default_factory=lambda: {"type": "object"}, hash=False)
    run: Callable[[dict[str, Any], RunContext], Awaitable[Any]] | None = None
    timeout: float | None = None
    idempotent: bool = False
    parallel: bool = True
    validate: Callable[[dict[str, Any]], object] | None = None
    function: Function | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise BuildError(f"a tool's name is a non-empty string, not {self.name!r}")
        if self.timeout is not None and not is_amount(self.timeout):
            raise BuildError(
                f"tool {self.name}: timeout is a number of seconds above 0, not {self.timeout!r}"
            )

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if self.function is None:
            raise TypeError(f"tool {self.name} was not made from a function")
        return self.function(*args, **keywords)


@overload
def tool(function: Function, /, *, name: str | None = ..., description: str | None = ...,
         timeout: float | None = ..., idempotent: bool = ..., parallel: bool = ...) -> Tool: ...  # fmt: skip
@overload
def tool(*, name: str | None = ..., description: str | None = ..., timeout: float | None = ...,
         idempotent: bool = ..., parallel: bool = ...) -> Callable[[Function], Tool]: ...  # fmt: skip
@checks_keywords
def tool(function: Function | None = None, /, *, name: str | None = None, description: str | None = None,
         timeout: float | None = None, idempotent: bool = False, parallel: bool = True) -> Any:  # fmt: skip
    """Make a `Tool` of a typed function. Its schema comes from the signature and the docstring.

    A sync function runs in a thread. One whose body is only a docstring or `...` is the host's to run.
    """
    if function is None:
        return functools.partial(
            tool,
            name=name,
            description=description,
            timeout=timeout,
            idempotent=idempotent,
            parallel=parallel,
        )
    if not callable(function):
        hint = "; use reactor_handlers.children.as_tool" if hasattr(function, "session") else ""
        raise BuildError(f"a tool is a function, not {function!r}{hint}")
    name = name or name_of(function)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise BuildError(f"tool {name}: providers need 1 to 64 of A-Z, a-z, 0-9, _ and -; use tool(name=...)")
    signature = inspect.signature(function)
    context = context_parameter(signature)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != context]
    summary, described = read_docstring(function, [parameter.name for parameter in parameters])
    mistakes: list[str] = []
    fields = list(_fields(function, parameters, described, mistakes))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        mistakes.append("it yields, but a tool returns its result")
    if mistakes:
        raise BuildError(*(f"tool {name}: {mistake}" for mistake in mistakes))
    shape = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    schema = {key: value for key, value in schema_of(shape).items() if key != "title"}

    read = msgspec.json.Decoder(shape, strict=False, dec_hook=to_model).decode

    def bind(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return msgspec.structs.asdict(read(encode(arguments)))
        except msgspec.ValidationError as error:
            raise ToolError(f"Bad arguments for {name}: {error}") from None

    threaded = not is_async(function)

    async def run(arguments: dict[str, Any], ctx: RunContext) -> Any:
        keywords = bind(arguments)
        if context:
            keywords[context] = ctx
        if threaded:
            return await maybe_await(await ctx._in_thread(functools.partial(function, **keywords)))
        return await function(**keywords)

    body = None if _has_no_body(function, signature) else run
    return Tool(name, description or summary, schema, body, timeout, idempotent, parallel, bind, function)


def _fields(
    function: Function, parameters: list[inspect.Parameter], described: dict[str, str], mistakes: list[str]
) -> Iterator[Any]:
    plain = inspect.unwrap(getattr(function, "func", function))
    names = getattr(plain if inspect.isroutine(plain) else type(plain).__call__, "__globals__", {})
    for parameter in parameters:
        name, default = parameter.name, parameter.default
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            mistakes.append(f"a model passes arguments by name, so it cannot fill {parameter}")
            continue
        if parameter.annotation is parameter.empty:
            hint = "; did you mean `ctx: RunContext`?" if name in ("context", "run_context") else ""
            mistakes.append(f"parameter {name!r} needs a type annotation{hint}")
            continue
        try:
            holder = SimpleNamespace(__annotations__={name: parameter.annotation})
            kind = typing.get_type_hints(holder, names, include_extras=True)[name]
            schema_of(kind)
        except Exception as error:
            mistakes.append(f"parameter {name!r} has a type that a model cannot send ({describe(error)})")
            continue
        if name in described:
            kind = Annotated[kind, msgspec.Meta(description=described[name])]
        if default is parameter.empty:
            yield name, kind
        elif isinstance(default, str | int | float | None):
            yield name, kind, default
        else:
            yield name, kind, msgspec.field(default_factory=lambda value=default: value)  # type: ignore[misc]


def _has_no_body(function: Function, signature: inspect.Signature) -> bool:
    code = getattr(function, "__code__", None)
    if (
        code is None
        or code.co_names
        or any(step.opname.startswith("LOAD_DEREF") for step in dis.Bytecode(code))
    ):
        return False
    returns_none = signature.return_annotation in (None, "None")
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        # Without source, `...` compiles as `pass` does: only the promise of a result tells them apart.
        loads = [
            step for step in dis.Bytecode(code) if step.opname.startswith(("LOAD", "RETURN_CONST", "BUILD"))
        ]
        empty = len(loads) == 1 and loads[0].argval is None
        return empty and not returns_none and signature.return_annotation is not signature.empty
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    constants = [
        line.value.value
        for line in definition.body
        if isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
    ]
    return len(constants) == len(definition.body) and (... in constants or not returns_none)
