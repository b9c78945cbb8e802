"""NamedTuples to JSON values and back, checked against their annotations.

Whatever comes from a peer or a file passes through `load`, so the code behind it can trust its types. Unknown keys are
skipped and missing ones take their defaults, which lets a record gain a field without outdating stored copies.

A record may also have an `is_valid` method, for what types cannot say.

Modules that define records must not postpone their annotations, and must spell them as Python 3.9 can evaluate them.
"""

import functools
from typing import Any, Callable, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")
_Loader = Callable[[Any], Any]


class Malformed(Exception):
    """Bytes or JSON that do not have the shape they should."""


def dump(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        fields = getattr(value, "_fields", None)
        return [dump(item) for item in value] if fields is None else dict(zip(fields, map(dump, value)))
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    return value


def load(kind: type[T], data: Any) -> T:
    return cast(T, _loader(cast(Any, kind))(data))


def _expect(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise Malformed(f"expected {kinds[0].__name__}, found {type(data).__name__}")
    return data


@functools.cache
def _loader(kind: Any) -> _Loader:
    origin, args = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda data: data
    if origin is Union:  # only Optional[...] is used
        inner = _loader(args[0])
        return lambda data: None if data is None else inner(data)
    if origin is list:
        item = _loader(args[0])
        return lambda data: [item(entry) for entry in _expect(data, list)]
    if origin is dict:
        item = _loader(args[1])
        return lambda data: {key: item(entry) for key, entry in _expect(data, dict).items()}
    if kind is float:
        return _finite
    if hasattr(kind, "_fields"):
        return _record_loader(kind)
    return lambda data: _expect(data, kind)


def _finite(data: Any) -> float:
    if not -1e300 < _expect(data, float, int) < 1e300:
        raise Malformed("expected a finite number")
    return float(data)


def _record_loader(kind: Any) -> _Loader:
    fields = [(name, _loader(annotation)) for name, annotation in kind.__annotations__.items()]

    def load_record(data: Any) -> Any:
        _expect(data, dict)
        values = {}
        for name, loader in fields:
            if name in data:
                try:
                    values[name] = loader(data[name])
                except Malformed as error:
                    raise Malformed(f"{name}: {error}") from None
            elif name not in kind._field_defaults:
                raise Malformed(f"{name} is missing")
        record = kind(**values)
        if hasattr(record, "is_valid") and not record.is_valid():
            raise Malformed(f"not a valid {kind.__name__}: {str(data)[:100]}")
        return record

    return load_record
