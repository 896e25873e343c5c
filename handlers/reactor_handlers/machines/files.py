"""Makes a `Machine` of a YAML, TOML or JSON file, binding its callbacks by name."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from reactor import BuildError, Machine, ReactorWarning, Row, State, did_you_mean
from reactor.testing import read_duration
from reactor_handlers.machines.documents import Node, read_document

_TOP_KEYS = ("name", "description", "initial", "states", "transitions")
_STATE_CALLBACKS = ("execute", "on_enter", "on_exit")
_STATE_KEYS = (
    "description",
    "parent",
    "initial",
    "final",
    "timeout",
    "idempotent",
    "states",
    *_STATE_CALLBACKS,
)
_ROW_CALLBACKS = ("guard", "update", "callback")
_ROW_KEYS = ("description", "from", "event", "to", *_ROW_CALLBACKS)
_OTHER_WORDS = {"source": "from", "target": "to", "dest": "to", "on": "event", "trigger": "event"}
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
MAX_ROWS = 10_000


def load_machine(
    path: str | os.PathLike[str],
    callbacks: Mapping[str, Callable[..., Any]] | object | None = None,
    *,
    context: type[Any] | None = None,
    data: Mapping[str, Any] | None = None,
) -> Machine[Any]:
    """Load a table from a YAML, TOML or JSON file. The file is data: nothing that it names is imported.

    Args:
        path: The file.
        callbacks: The functions that the file may name: a mapping, or a module or object whose public
            functions they are. With none, the machine can be drawn and checked, but a callback that is
            called raises `BuildError`.
        context: The context's type, which a journalled context is decoded to.
        data: For each event that declares one, the type that its data is decoded to.

    Raises:
        BuildError: With every mistake in the file, each with its place.
    """
    path = Path(path)
    reader = _Reader(None if callbacks is None else _functions_of(callbacks))
    document = read_document(path)
    if not isinstance(document.value, tuple):
        raise BuildError(f"{path}: a machine file is a mapping with `initial`, `states` and `transitions`")
    top = reader.fields(document, _TOP_KEYS, "a machine file")
    name, initial = reader.name(top.get("name")) or path.stem, reader.name(top.get("initial"))
    if "initial" in top:
        reader.places["the initial state"] = top["initial"].place
    states = reader.states(top["states"], None) if "states" in top else None
    rows = reader.rows(top["transitions"]) if "transitions" in top else []
    if reader.mistakes:
        raise BuildError(*dict.fromkeys(reader.mistakes))
    try:
        machine = Machine(initial, rows, states=states, name=name, context=context, data=data)
    except BuildError as error:
        raise BuildError(*(reader.placed(mistake, path) for mistake in error.mistakes)) from None
    for warning in machine.warnings:
        warnings.warn(reader.placed(warning, path), ReactorWarning, stacklevel=2)
    return machine


def _functions_of(callbacks: Any) -> Mapping[str, Any]:
    if isinstance(callbacks, Mapping):
        return callbacks
    names = getattr(callbacks, "__all__", None)
    if names is None:
        names = [name for name in dir(callbacks) if not name.startswith("_")]
        if inspect.ismodule(callbacks):  # What a module merely imports is not on offer to a file.
            names = [
                n for n in names if getattr(vars(callbacks).get(n), "__module__", "") == callbacks.__name__
            ]
    # Looked up statically first, so that listing an object's functions runs none of its properties.
    static = {name: inspect.getattr_static(callbacks, name, None) for name in names}
    return {
        n: getattr(callbacks, n) for n, it in static.items() if callable(it) or isinstance(it, classmethod)
    }


class _Reader:
    """Turns nodes into states and rows, noting each mistake and going on."""

    def __init__(self, functions: Mapping[str, Any] | None) -> None:
        self._functions = functions
        self._unbound: dict[str, Callable[..., Any]] = {}
        self.mistakes: list[str] = []
        self.places: dict[str, str] = {}  # By the words that a table's own messages begin with.

    def placed(self, message: str, path: Path) -> str:
        known = [words for words in self.places if message.startswith(words)]
        return f"{self.places[max(known, key=len)] if known else path}: {message}"

    def fields(self, node: Node, known: tuple[str, ...], what: str) -> dict[str, Node]:
        found: dict[str, Node] = {}
        if node.value is not None and not isinstance(node.value, tuple):
            self._wrong(node, f"{what} is a mapping, with keys such as {known[-2]} and {known[-1]}")
        for key, value in node.value if isinstance(node.value, tuple) else ():
            word = (self.name(key) or "").lower().replace("-", "_")
            if word in found:
                self._wrong(key, f"{word!r} is given twice")
            elif word in known:
                found[word] = value
            elif word != "$schema":
                self._wrong(
                    key, f"{what} has no key {word!r}{did_you_mean(_OTHER_WORDS.get(word, word), known)}"
                )
        return {word: value for word, value in found.items() if value.value is not None}

    def name(self, node: Node | None) -> str | None:
        if node is None:
            return None
        if isinstance(node.value, str) and node.value.strip():
            return node.value.strip()
        self._wrong(node, f"expected a name, found {_kind_of(node)}")
        return None

    def states(self, node: Node, parent: str | None) -> list[State]:
        if not isinstance(node.value, list | tuple):
            self._wrong(node, "states is a mapping of names to settings, or a list of names")
            return []
        states = []
        for entry in node.value:
            if isinstance(entry, Node) and isinstance(entry.value, tuple):  # `- paying: {timeout: 30}`
                states += self.states(entry, parent)
            else:
                key, settings = entry if isinstance(entry, tuple) else (entry, Node(None, entry.place))
                states += self._state(key, settings, parent)
        return states

    def rows(self, node: Node) -> list[Row]:
        if not isinstance(node.value, list):
            self._wrong(node, "transitions is a list of rows, each with `from`, `event` and `to`")
            return []
        rows: list[Row] = []
        for item in node.value:
            noted, given = len(self.mistakes), self.fields(item, _ROW_KEYS, "a row")
            if missing := [key for key in ("from", "event") if key not in given]:
                if len(self.mistakes) == noted:
                    self._wrong(item, f"a row needs `{'` and `'.join(missing)}`")
                continue
            sources, events, target = self._names(given["from"]), self._names(given["event"]), given.get("to")
            if len(rows) + len(sources) * len(events) > MAX_ROWS:
                raise BuildError(f"{item.place}: a machine file has at most {MAX_ROWS:,} rows")
            rest = (self.name(target), *(self._function(given.get(role)) for role in _ROW_CALLBACKS))
            for row in (Row(source, event, *rest) for source in sources for event in events):  # type: ignore[arg-type]
                self.places[f"row {row}"] = item.place
                rows.append(row)
        return rows

    def _state(self, key: Node, settings: Node, parent: str | None) -> list[State]:
        name, given = self.name(key) or "", self.fields(settings, _STATE_KEYS, "a state")
        self.places[f"state '{name}'"] = key.place
        if parent and "parent" in given:
            self._wrong(given["parent"], f"state '{name}' is nested in '{parent}', so it takes no `parent`")
        state = State(
            name,
            parent=parent or self.name(given.get("parent")),
            initial=self.name(given.get("initial")),
            final=self._flag(given.get("final")),
            timeout=self._seconds(given.get("timeout")),
            idempotent=self._flag(given.get("idempotent")),
            **{role: self._function(given.get(role)) for role in _STATE_CALLBACKS},
        )
        return [state, *(self.states(given["states"], name) if "states" in given else ())]

    def _names(self, node: Node) -> list[str]:
        several = node.value if isinstance(node.value, list) and node.value else [node]
        return [name for each in several if (name := self.name(each))]

    def _flag(self, node: Node | None) -> bool:
        word = "false" if node is None else str(node.value).strip().lower()
        if node and word not in _FLAGS:
            near = did_you_mean(word, _FLAGS) if isinstance(node.value, str) else ""
            self._wrong(node, f"expected true or false, found {_kind_of(node)}{near}")
        return _FLAGS.get(word, False)

    def _seconds(self, node: Node | None) -> float | None:
        if node is None:
            return None
        written: str | float = node.value if isinstance(node.value, str) else _kind_of(node)
        with contextlib.suppress(ValueError):
            written = float(written)
        try:
            return read_duration(written)
        except ValueError as error:
            self._wrong(node, str(error))
            return None

    def _function(self, node: Node | None) -> Callable[..., Any] | None:
        if node is None or (name := self.name(node)) is None:
            return None
        if self._functions is None:
            return self._unbound.setdefault(name, _unbound(name, node.place))
        if name not in self._functions:
            self._wrong(node, f"no callback is named {name!r}{did_you_mean(name, self._functions)}")
        return self._functions.get(name)

    def _wrong(self, node: Node, mistake: str) -> None:
        self.mistakes.append(f"{node.place}: {mistake}")


def _kind_of(node: Node) -> str:
    if isinstance(node.value, str):
        return repr(node.value[:40])
    return "nothing" if not node.value else "a list" if isinstance(node.value, list) else "a mapping"


def _unbound(name: str, place: str) -> Callable[..., Any]:
    def stand_in(_: object) -> Any:
        raise BuildError(f"{place}: {name!r} is not bound to a function; load the file with its callbacks")

    stand_in.__name__ = name
    return stand_in
