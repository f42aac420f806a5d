"""Puts several datasets together, so that they give what one file with a client column would."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.data.dataset import TEST, Array, Dataset, concatenate, group_numbers
from rayfl.data.parts import concatenate_labels, concatenate_values, unique_values
from rayfl.data.wording import is_integer, short_list


def shared_classes(parts: Mapping[str, Dataset], by_members: bool) -> tuple[tuple[str, ...], list[str]]:
    """The members' classes in the order of their outputs, and the notices. Equal names are one class.

    Classes that a member lists keep that order. The others are sorted, with those of only test rows last.
    `by_members` instead takes each member's classes in turn.
    """
    members = list(parts.values())
    if not members[0].classes:
        return (), []
    lists = [member.classes for member in members if member.has_class_order]
    listed = {name for own in lists for name in own}
    lists.sort(key=lambda own: set(own) != listed)  # a list that has them all decides
    names = unique_values(np.array([name for member in members for name in member.classes]))[0].tolist()
    learned = {
        member.classes[label] for member in members for label in np.unique(member.y[member.split != TEST])
    }
    names.sort(key=lambda name: name not in learned)
    classes = tuple(dict.fromkeys([*(name for own in lists for name in own), *names]))
    notices = _unshared_class_notices(parts)
    in_turn = tuple(dict.fromkeys(name for member in members for name in member.classes))
    if not by_members or in_turn == classes:
        return classes, notices
    notice = Caution(
        f"With class_order: members, the outputs stand for the classes {short_list(in_turn)}, and not "
        f"{short_list(classes)}. Trained weights, and options that give classes by position, must agree."
    )
    return in_turn, [*notices, notice]


def _unshared_class_notices(parts: Mapping[str, Dataset]) -> list[str]:
    """Sites may hold different classes. But numbers beside words, or two whole lists, are two codings."""
    holders = Counter(name for part in parts.values() for name in part.classes)
    alone = []
    for title, part in parts.items():
        if any(holders[name] > 1 for name in part.classes):
            continue
        others = holders.keys() - set(part.classes)
        is_other_kind = all(map(is_integer, part.classes)) != all(map(is_integer, others))
        if is_other_kind or (part.has_class_order and not all(map(is_integer, part.classes))):
            raise InputError(
                f"data.source: shared labels are matched by name, but no other member has any class of "
                f"{title} ({', '.join(part.classes[:3])}, ...). Write the labels in one way. To keep them "
                "apart, set labels: stacked"
            )
        alone.append(title)
    if not alone:
        return []
    return [
        Caution(
            f"These members share no class with any other: {short_list(alone)}. If they have other names "
            "for the same classes, write the labels in one way."
        )
    ]


def join_datasets(
    parts: Mapping[str, Dataset], classes: tuple[str, ...], by_client_column: bool, shares_groups: bool
) -> Dataset:
    """Each part is a client, unless the clients come `by_client_column`. `classes` has those of all parts."""
    titles, members = list(parts), list(parts.values())
    codes = {name: code for code, name in enumerate(classes)}
    labels = [np.array([codes[name] for name in one.classes])[one.y] if classes else one.y for one in members]
    member = np.repeat(np.arange(len(members)), [len(y) for y in labels])
    split = np.concatenate([one.split for one in members])

    def column(name: str) -> Array | None:
        values = [getattr(one, name) for one in members]
        return None if any(own is None for own in values) else concatenate_values(titles, values, name)

    group_id = column("group_id") if shares_groups else None
    if group_id is None:
        group = _separate_groups(members)
    else:
        group = group_numbers(group_id, split, lambda row: titles[member[row]])
    return Dataset(
        x=concatenate([(title, part.x) for title, part in parts.items()]),
        y=concatenate_labels(list(zip(titles, labels, strict=True))),
        classes=classes,
        split=split,
        client=column("client") if by_client_column else None,
        attribute=column("attribute"),
        member=None if by_client_column else member,
        members=tuple(titles),
        group=group,
        notes=tuple(dict.fromkeys(note for one in members for note in one.notes)),
        unowned=~np.concatenate([one.has_client() for one in members]) if by_client_column else None,
        order=column("order"),
        group_id=group_id,
        has_class_order=all(one.has_class_order for one in members),
        listed=frozenset().union(*(one.listed for one in members)),
        label_columns=members[0].label_columns,
        text_unit=members[0].text_unit,
    )


def _separate_groups(members: list[Dataset]) -> Array | None:
    """Group numbers that no two members share. In a member without groups, each row is its own group."""
    if all(member.group is None for member in members):
        return None
    own = [np.arange(len(member.y)) if member.group is None else member.group for member in members]
    return np.concatenate([groups + (place << 40) for place, groups in enumerate(own)])
