"""Making values of what `unpickle` recorded: arrays, plain containers, and placeholders."""

from typing import Any

from jaxops.paddle_files.arrays import NAME_TABLE, as_tensor
from jaxops.paddle_files.numpy_pickles import encoded_bytes, numpy_value
from jaxops.paddle_files.placeholder import Placeholder
from jaxops.paddle_files.unpickler import Call

_ARRAY_MAKERS = ("numpy._core.multiarray._reconstruct", "numpy._core.numeric._frombuffer")


def rebuild(stored: object, *, with_name_tables: bool) -> object:
    """``stored`` without calls. With name tables, each dict of named tensors gains one."""
    top = stored.entries if isinstance(stored, Call) else stored
    has_names = isinstance(top, dict) and NAME_TABLE in top
    all_are_tensors = not (has_names or _holds_named_tensor(stored, set()))
    return _Builder(all_are_tensors, with_name_tables).build(stored, False)


class _Builder:
    """Builds once what the file holds once, so tied arrays stay tied, and cycles end.

    Paddle's conventions stop at an object. ``in_object``, an array or a pair of a string and an
    array is only that, and a tensor is known by the call that Paddle writes for it.
    """

    def __init__(self, all_are_tensors: bool, with_name_tables: bool) -> None:
        self._all_are_tensors = all_are_tensors
        self._with_name_tables = with_name_tables
        self._done: dict[int, object] = {}

    def build(self, x: object, in_object: bool) -> Any:
        if not isinstance(x, dict | list | tuple | set | frozenset | Call | type):
            return x
        if id(x) not in self._done:
            self._done[id(x)] = self._build_new(x, in_object)
        return self._done[id(x)]

    def _build_new(self, x: Any, in_object: bool) -> object:
        if pair := _named_tensor(x, in_object):
            return as_tensor(self.build(pair[1], in_object))
        if isinstance(x, Call):
            return self._result_of(x, in_object)
        if isinstance(x, type):
            return Placeholder(x.name)  # type: ignore[attr-defined]
        if isinstance(x, dict):
            return self._dict(x, x, in_object)
        if isinstance(x, list):
            self._done[id(x)] = built = list[object]()
            built.extend(self.build(item, in_object) for item in x)
            return built
        return type(x)(self.build(item, in_object) for item in x)

    def _dict(self, x: object, entries: dict[object, object], in_object: bool) -> object:
        self._done[id(x)] = built = dict[object, object]()
        names = {}
        for stored_key, item in entries.items():
            key = self.build(stored_key, in_object)
            built[key] = self.build(item, in_object)
            if pair := _named_tensor(item, in_object):
                names[key] = pair[0]
        if names and self._with_name_tables:
            built.setdefault(NAME_TABLE, names)
        return built

    def _result_of(self, call: Call, in_object: bool) -> object:
        if (value := numpy_value(call)) is not None:
            return as_tensor(value) if self._all_are_tensors and not in_object else value
        if call.state is not None or call.kwargs or call.elements:
            return self._placeholder(call)
        match call.name, call.args:
            case ("collections.OrderedDict", ()) | ("collections.defaultdict", () | (_,)):
                return self._dict(call, call.entries, in_object)
            case "collections.OrderedDict", (list(pairs),):  # from Python 2
                return self._dict(call, dict(pairs) | call.entries, in_object)
            case "builtins.eval", ("data", {"data": array}):  # Paddle's DenseTensor
                return self.build(array, in_object)
            case "builtins.set", (list(items),):
                return set(self.build(items, in_object))
            case "builtins.frozenset", (list(items),):
                return frozenset(self.build(items, in_object))
            case "builtins.complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
        data = encoded_bytes(call)
        return self._placeholder(call) if data is None else data

    def _placeholder(self, call: Call) -> Placeholder:
        self._done[id(call)] = built = Placeholder(call.name)
        built.args = self.build(call.args, True)
        built.kwargs = self.build(call.kwargs, True)
        built.state = self.build(call.state, True)
        built.elements = self.build(call.elements, True)
        built.entries = self.build(call.entries, True)
        return built


def _named_tensor(x: object, in_object: bool) -> tuple[str, Call] | None:
    """The name and the array, if ``x`` is how Paddle stores a tensor."""
    match x:
        case Call(name="builtins.tuple", args=(pair,)):
            return _named_tensor(pair, False)
        case tuple((str(name), Call() as array)) if not in_object and array.name in _ARRAY_MAKERS:
            return name, array
    return None


def _holds_named_tensor(x: object, seen: set[int], in_object: bool = False) -> bool:
    if not isinstance(x, dict | list | tuple | set | frozenset | Call) or id(x) in seen:
        return False
    seen.add(id(x))
    if _named_tensor(x, in_object):
        return True
    if isinstance(x, Call):
        in_object |= x.name not in ("collections.OrderedDict", "collections.defaultdict")
        x = vars(x)
    items = x.values() if isinstance(x, dict) else x
    return any(_holds_named_tensor(item, seen, in_object) for item in items)
