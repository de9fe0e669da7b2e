"""A label is a name for some pieces. These are the ways in which a user can give them out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Literal

from torch import Tensor, nn

from .._model.model import Model
from .._model.pieces import Piece
from .._model.selection import parameters_in
from .._torch.modules import parameters_of

Labeling = Literal["parameters", "layers"] | Callable[[str], str | None] | Mapping[str, Any]


def labeler_for(given: Any, option: str) -> ByName | ByMembers | None:
    if given is None:
        return None
    if isinstance(given, Mapping):
        return ByMembers(given, option)
    if not (callable(given) or given in ("parameters", "layers")):
        raise ValueError(
            f'{option} must be "parameters", "layers" or a function from a parameter\'s name to a '
            f"label, not {given!r}."
        )
    return ByName(given, option)


def layer_of(name: str) -> str:
    parts = name.split(".")
    numeric = next((index for index, part in enumerate(parts) if part.isdecimal()), None)
    return ".".join(parts[:-1] if numeric is None else parts[: numeric + 1]) or name


def roots_of(model: Model, pieces: list[Piece]) -> list[int | None]:
    """For each piece, the index of the given module that it lies in."""
    roots = {id(module): home.root for module, home in model.all_homes.items()}
    return [roots.get(piece.owner) for piece in pieces]


_RULES: dict[str, Callable[[str], str]] = {"parameters": str, "layers": layer_of}


class ByName:
    def __init__(self, given: Any, option: str) -> None:
        self.given, self.option = given, option
        self.declared: Iterable[str] = ()  # labels that exist even if no piece has them

    def key(self) -> Hashable:
        """Whatever else than the model the labels depend on."""
        return None

    def label(self, model: Model, pieces: list[Piece]) -> list[str | None]:
        rule = self.given if callable(self.given) else _RULES[self.given]
        names = [piece.name for piece in pieces]
        labels = list(map(rule, names))
        for name, label in zip(names, labels, strict=True):
            if not (label is None or isinstance(label, str)):
                raise TypeError(
                    f"{self.option} must return a str or None, but gave {label!r} for {name}."
                )
        return labels

    def clashes(self, model: Model, pieces: list[Piece]) -> set[str]:
        """The labels that would join several of the given models, only because of their names.

        A function that gives one label to different names has meant that.
        """
        if len(model.selection.roots) < 2:
            return set()
        labels = self.label(model, pieces)
        keys = [piece.name for piece in pieces] if callable(self.given) else labels
        models = Counter(key for key, _ in set(zip(keys, roots_of(model, pieces), strict=True)))
        pairs = zip(keys, labels, strict=True)
        return {label for key, label in pairs if models[key] > 1 and label is not None}


class ByMembers:
    """Each label comes with its modules, parameters and optimizers."""

    def __init__(self, given: Mapping[str, Any], option: str) -> None:
        self.given, self.option = {}, option
        for label, members in given.items():
            many = isinstance(members, Iterable) and not _is_member(members)
            self.given[label] = list(members) if many else [members]
            if not (isinstance(label, str) and all(map(_is_member, self.given[label]))):
                raise TypeError(
                    f"{option} must map each label, a str, to modules, parameters or an "
                    f"optimizer, but its entry for {label!r} does not."
                )
        self.declared: Iterable[str] = self.given
        members = [member for many in self.given.values() for member in many]
        self._optimizers = [each for each in members if not isinstance(each, (Tensor, nn.Module))]

    def key(self) -> Hashable:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return tuple(tuple(map(id, group["params"])) for group in groups)

    def label(self, model: Model, pieces: list[Piece]) -> list[str | None]:
        keys = [(piece.owner, id(model.parameters[piece.position])) for piece in pieces]
        held = {key for pair in keys for key in pair}
        found: dict[int, set[str]] = {}  # by the id of a module or a parameter
        for label, members in self.given.items():
            for member in members:
                for ids, needed in _parts(member, model.replaced):
                    if needed and held.isdisjoint(ids):
                        raise ValueError(
                            f"{self.option}[{label!r}] has parameters that this GradClipper does "
                            "not. Build both from the same model, after it has been sharded."
                        )
                    for key in ids:
                        found.setdefault(key, set()).add(label)
        labels = [sorted({*found.get(owner, ()), *found.get(param, ())}) for owner, param in keys]
        for piece, own in zip(pieces, labels, strict=True):
            if len(own) > 1:
                raise ValueError(
                    f"{piece.name} is in both {own[0]!r} and {own[1]!r} of {self.option}. Give "
                    "each parameter at most one label."
                )
        return [own[0] if own else None for own in labels]


def _is_member(value: Any) -> bool:
    return isinstance(value, (Tensor, nn.Module)) or hasattr(value, "param_groups")


def _parts(member: Any, replaced: dict[int, Tensor]) -> Iterator[tuple[list[int], bool]]:
    """The ids that `member` stands for, in parts, and whether the clipper must hold each part."""
    if isinstance(member, nn.Module):
        modules = list(member.modules())
        shown = [param for module in modules for param in parameters_of(module).values()]
        params = [replaced.get(id(param), param) for param in shown if param is not None]
        yield [*map(id, modules), *map(id, params)], any(param.requires_grad for param in params)
    else:
        for param in [member] if isinstance(member, Tensor) else parameters_in([member]):
            yield [id(replaced.get(id(param), param))], param.requires_grad
