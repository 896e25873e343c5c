"""Read-only dicts and lists, so that nothing that is shown a conversation can change it.

Messages are frozen, but a call's arguments and a provider's opaque blocks are JSON, made of dicts and lists.
Changing one in place would make the live conversation differ from its journal.

The host, a tool and a tool's hooks get plain copies. Models and other hooks are shown the whole history at
every step, and copying it each time would cost more with each step. So the conversation's own dicts and lists
are made read-only once, as they enter. They still equal plain ones, and `copy.deepcopy` gives plain ones.
"""

from typing import Any, NoReturn

from reactor.core.codec import MAX_NESTING

_CONTAINERS = (dict, list)


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "this is part of a conversation, and is read-only; change a copy.deepcopy() of it instead"
    )


class ReadOnlyDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __deepcopy__(self, memo: object) -> Any:
        return plain_copy(self)


class ReadOnlyList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __deepcopy__(self, memo: object) -> Any:
        return plain_copy(self)


def plain_copy(value: Any) -> Any:
    """A deep copy of JSON data, which may be changed."""
    return _copy(value, dict, list, MAX_NESTING)


def read_only(value: Any) -> Any:
    """A deep, read-only copy of JSON data."""
    return _copy(value, ReadOnlyDict, ReadOnlyList, MAX_NESTING)


def _copy(value: Any, dict_type: type[Any], list_type: type[Any], levels: int) -> Any:
    # Deeper data is refused where it enters. An old journal may hold some, and must still replay.
    if levels == 0 or not isinstance(value, _CONTAINERS):
        return value
    if isinstance(value, list):
        return list_type([_copy(item, dict_type, list_type, levels - 1) for item in value])
    copy = dict_type(value)
    for key, item in value.items():
        if isinstance(item, _CONTAINERS):
            dict.__setitem__(copy, key, _copy(item, dict_type, list_type, levels - 1))
    return copy
