"""The labels of `track` and `clip_by`. A label is a name for some parameters.

All ranks agree on the labels once, as each becomes a column of the all-reduce. Using them does not
communicate.
"""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from .arguments import parameters_in
from .collectives import Peers
from .internals import parameters_of
from .layout import Layout, Scope
from .model import MOST_PLANS, Model
from .pieces import Piece
from .slots import Slot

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
    """The label under "layers": the name up to its first number, or else that of the module."""
    parts = name.split(".")
    numeric = next((index for index, part in enumerate(parts) if part.isdecimal()), None)
    return ".".join(parts[:-1] if numeric is None else parts[: numeric + 1]) or name


def roots_of(model: Model, pieces: list[Piece]) -> list[int | None]:
    """For each piece, the index of the given module that it lies in."""
    roots = {id(module): info.root for module, info in model.all_infos.items()}
    return [roots.get(piece.owner) for piece in pieces]


_BUILT_IN_LABELS: dict[str, Callable[[str], str]] = {"parameters": str, "layers": layer_of}


class ByName:
    """Labels that a function makes of the parameters' names."""

    def __init__(self, given: Any, option: str) -> None:
        self.given, self.option = given, option
        self.declared: Iterable[str] = ()  # labels that exist even if no piece has them

    def key(self) -> Hashable:
        """What the labels depend on beside the model, for the key of a plan."""
        return None

    def label(self, model: Model, pieces: list[Piece]) -> list[str | None]:
        rule = self.given if callable(self.given) else _BUILT_IN_LABELS[self.given]
        names = [piece.name for piece in pieces]
        labels = list(map(rule, names))
        for name, label in zip(names, labels, strict=True):
            if not (label is None or isinstance(label, str)):
                raise TypeError(
                    f"{self.option} must return a str or None, but gave {label!r} for {name}."
                )
        return labels

    def clashes(self, model: Model, pieces: list[Piece]) -> set[str]:
        """The labels that would merge parts of several models, only because their names are equal.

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
    """Labels that each come with their own modules, parameters and optimizers."""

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


Labeler = ByName | ByMembers | None
# Copies of one tied weight share this: the stages that hold it, and its number among their ties.
Tie = tuple[tuple[int, ...], int]
_MODEL = re.compile(r"^parameters\[\d+\]\.")
_NUMBER = re.compile(r"(\d+)")


class _TiedCopy(NamedTuple):
    """One stage's copy of a tied weight, with its labels there."""

    tie: Tie
    stage: int
    name: str
    tracked: str | None
    group: str | None


@dataclass(eq=False)
class Labels:
    """The labels of all ranks, in an order that they share, once `agree` has run."""

    track: Labeler
    clip_by: Labeler
    tracked: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    ranks: set[int] | None = None  # those that have agreed, if the labels outlast the call
    joined: dict[str, str] = field(default_factory=dict)  # groups that tied weights made one
    factors: dict[tuple[Tie, str | None], float] = field(default_factory=dict)
    clashing: set[str] = field(default_factory=set)  # groups of which each model gets its own

    def __post_init__(self) -> None:
        self.plans: deque[Any] = deque(maxlen=MOST_PLANS)  # those that were made with these labels

    def key(self) -> Hashable:
        """What the labels depend on beside the model, for the key of a plan."""
        return tuple(each.key() for each in (self.track, self.clip_by) if each)

    def as_plain(self) -> dict[str, Any]:
        """The labels in plain values, for a pickle."""
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        labelers = {"track": self.track, "clip_by": self.clip_by}
        return plain | {option: each and each.given for option, each in labelers.items()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Labels:
        labelers = {
            option: labeler_for(plain.get(option), option) for option in ("track", "clip_by")
        }
        values: dict[str, Any] = plain | labelers
        return cls(**values)

    def agree(self, model: Model, pieces: list[Piece], scope: Scope, peers: Peers) -> None:
        """Learn the other ranks' labels. What is wrong on one rank raises on all of them."""
        mine: set[tuple[str, Any]] = set()
        try:
            for kind, labeler in (("tracked", self.track), ("group", self.clip_by)):
                if labeler:
                    mine.update((kind, label) for label in labeler.declared)
            if isinstance(self.clip_by, ByName):
                self.clashing = self.clip_by.clashes(model, pieces)
                if scope.pipelined and isinstance(self.clip_by.given, str):
                    mine.update(("name", (name, scope.stage)) for name in _untied(model, pieces))
            for tie, name, tracked, group in self._label(model, pieces, scope):
                mine.update([("tracked", tracked), ("group", group)])
                if tie:
                    mine.add(("copy", _TiedCopy(tie, scope.stage, name, tracked, group)))
        except Exception as error:
            if peers.is_alone:
                raise
            mine.add(("error", (isinstance(error, TypeError), str(error))))
        found: dict[str, set[Any]] = {}
        for kind, value in peers.union(mine):
            found.setdefault(kind, set()).add(value)
        if "error" in found:
            is_type_error, message = min(found["error"])
            raise (TypeError if is_type_error else ValueError)(message)
        _check_stages_share_none(found.get("name", ()))
        self._settle_ties(sorted(found.get("copy", ()), key=lambda c: (c.tie, c.stage, c.name)))
        self.tracked = _in_natural_order(found.get("tracked", ()))
        self.groups = _in_natural_order(map(self._group, found.get("group", ())))

    def _settle_ties(self, copies: list[_TiedCopy]) -> None:
        """Put all copies of a tied weight in one group, and work out how each counts in `track`."""
        firsts = {copy.tie: copy for copy in reversed(copies)}
        for copy in copies:
            first = firsts[copy.tie]
            ours, theirs = self._group(copy.group), self._group(first.group)
            if ours == theirs:
                continue
            if not (self.clip_by and isinstance(self.clip_by.given, str) and ours and theirs):
                raise ValueError(
                    f"{first.name} and {copy.name} are tied, but clip_by puts them in {theirs!r} "
                    f"and {ours!r}, so the copies would drift apart. Give them one label."
                )
            self.joined[ours] = theirs
        stages = {(copy.tie, copy.stage, copy.tracked) for copy in copies}
        in_all = Counter(tie for tie, _, _ in stages)
        alike = Counter((tie, label) for tie, _, label in stages)
        self.factors = {(tie, label): in_all[tie] / n for (tie, label), n in alike.items()}

    def _group(self, label: str | None) -> str | None:
        while label in self.joined:
            label = self.joined[label]
        return label

    def _label(self, model: Model, pieces: list[Piece], scope: Scope) -> Iterable[tuple[Any, ...]]:
        """For each piece: its tie, its name and its two labels."""
        tracked, groups = (
            each.label(model, pieces) if each else [None] * len(pieces)
            for each in (self.track, self.clip_by)
        )
        if self.clashing:
            groups = [
                f"parameters[{root}].{group}" if group in self.clashing else group
                for group, root in zip(groups, roots_of(model, pieces), strict=True)
            ]
        names = (piece.name for piece in pieces)
        return zip(ties_of(pieces, scope), names, tracked, groups, strict=True)

    def check_ranks(self, layouts: Sequence[Layout]) -> None:
        """Raise if a mark has brought in ranks that did not take part in `agree`."""
        if self.ranks is None:
            return
        for axis in (axis for layout in layouts for axis in layout.marked):
            if not (axis.foreign or axis.ranks <= self.ranks):
                raise _gained(f"a mark over {axis}")

    def slots_of(self, model: Model, pieces: list[Piece], scope: Scope) -> list[Slot]:
        """Each piece's slot. This raises for a label that the ranks have not agreed on."""
        tracked, groups = (
            {None: None, **{label: index for index, label in enumerate(labels)}}
            for labels in (self.tracked, self.groups)
        )
        try:
            return [
                Slot(tracked[label], groups[self._group(group)], self.factors.get((tie, label), 1))
                for tie, _, label, group in self._label(model, pieces, scope)
            ]
        except KeyError as unknown:
            raise _gained(str(unknown)) from None


def _untied(model: Model, pieces: list[Piece]) -> list[str]:
    trained = (piece for piece in pieces if model.parameters[piece.position].requires_grad)
    return [piece.name for piece in trained if not piece.layout.tied]


def _check_stages_share_none(names: Iterable[tuple[str, int]]) -> None:
    stages = Counter(name for name, _ in names)
    if shared := [name for name, count in stages.items() if count > 1]:
        raise ValueError(
            f"Several stages have a parameter named {min(shared)!r}, and clip_by would make them "
            "one group. Keep the whole model's names in each stage, or give clip_by a function "
            "that adds the stage to a name."
        )


def as_once_merged(groups: Sequence[str]) -> tuple[list[str], list[int]]:
    """The groups as earlier releases merged them across models, and each group's index in those."""
    plain = [_MODEL.sub("", group) for group in groups]
    merged = _in_natural_order(plain)
    places = {group: index for index, group in enumerate(merged)}
    return merged, [places[group] for group in plain]


def ties_of(pieces: list[Piece], scope: Scope) -> list[Tie | None]:
    """For each piece, what identifies its tied weight on all stages, or None if it is not tied."""
    stages = sorted(scope.stages.ranks) if scope.stages and scope.pipelined else []
    seen: Counter[Hashable] = Counter()
    ties: list[Tie | None] = []
    for piece in pieces:
        ranks = {rank for axis in piece.layout.tied for rank in axis.ranks}
        holders = tuple(stage for stage, rank in enumerate(stages) if rank in ranks)
        seen[holders] += 1
        ties.append((holders, seen[holders]) if holders else None)
    return ties


def _gained(what: str) -> RuntimeError:
    return RuntimeError(
        f"The model has gained {what} since this GradClipper agreed on its labels with the other "
        "ranks. Build a new one on every rank, and carry the state over with state_dict() and "
        "load_state_dict()."
    )


def _in_natural_order(labels: Iterable[str | None]) -> list[str]:
    """Sorts layers.2 before layers.10."""

    def key(label: str) -> tuple[list[str | int], str]:
        parts: list[Any] = _NUMBER.split(label)
        parts[1::2] = map(int, parts[1::2])
        return parts, label

    return sorted({label for label in labels if label is not None}, key=key)
