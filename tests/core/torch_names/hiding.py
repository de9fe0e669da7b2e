"""Simulate a torch that has renamed a private name: torch still finds it, and fsdp_clip does not."""

import ast
import contextlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).parents[3] / "fsdp_clip"
_NOTHING = object()


def names_in(*files):
    """Every attribute that these files of the package read, with a dot or through a string."""
    names = set()
    for file in files:
        for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
            if isinstance(node, ast.Attribute):
                names.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.update(filter(str.isidentifier, node.value.replace(":", ".").split(".")))
    return names


def optional_names():
    """Those that are looked up when the package is imported, as in "module:name"."""
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    return sorted(re.findall(r'[^f]"(torch[\w.]*:[\w.]+)"', sources))


def _is_our_read():
    """Past torch's own `__getattr__`, and the standard library's helpers for names."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__getattr__" or frame.f_globals["__name__"] == "pkgutil":
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("fsdp_clip.")


class _Hidden:
    def __init__(self, name, original):
        self.name, self.original = name, original

    def __get__(self, instance, kind):
        if not _is_our_read():
            own = {} if instance is None else getattr(instance, "__dict__", {})
            if self.name in own:
                return own[self.name]
            if hasattr(self.original, "__get__"):
                return self.original.__get__(instance, kind)
            if self.original is not _NOTHING:
                return self.original
        raise AttributeError(f"'{kind.__name__}' object has no attribute '{self.name}'")

    def __set__(self, instance, value):
        if hasattr(self.original, "__set__"):
            self.original.__set__(instance, value)
        else:
            vars(instance)[self.name] = value

    def __delete__(self, instance):
        del vars(instance)[self.name]


@contextlib.contextmanager
def hidden(owner, name):
    """`owner` is a module, or a class whose instances lose the name too."""
    with contextlib.ExitStack() as undo:
        if isinstance(owner, ModuleType):
            undo.callback(setattr, owner, "__class__", type(owner))
            owner.__class__ = type("module", (type(owner),), {})
            owner = type(owner)
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, _Hidden(name, inspect.getattr_static(owner, name, _NOTHING)))
        yield
