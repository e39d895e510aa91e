"""What a file of Keras records of an optimizer's variables, and the description made of that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_sparse_opt.keras3.weight_files import Store
from tf_sparse_opt.optimizers.rule_names import SCALER, SPLIT
from tf_sparse_opt.state.description import CALLS, RATE, Entry, Optimizer


class Layout(NamedTuple):
    """The fields are the keys of the entry "layout"."""

    #: As `rule_of` words it. Empty if the file does not tell it.
    rule: str = ""
    #: What each state variable is for. The step count and the rate come first, and are not listed.
    roles: Sequence[str] = ()
    #: For each role, the position of its weight among those that the optimizer was built with.
    #: None if it belongs to no weight, or if that is not known.
    owners: Sequence[int | None] = ()
    #: Whether the variables are as a stock optimizer wrote them, so that no roles are known.
    stock: bool = False

    @classmethod
    def of(cls, store: Any) -> Layout:
        if (fields := Store(store).layout()) is None:
            return cls(stock=True)
        roles = fields["roles"]  # Format 1 has nothing else, but they give a wrapper away.
        rule = SCALER if "dynamic_scale" in roles else SPLIT if roles == [SPLIT] else ""
        return cls(rule, roles, [None] * len(roles))._replace(**fields)

    def write(self, store: Any) -> None:
        Store(store).set_layout(self._asdict())

    def described(self, values: Sequence[Any], by_owner: bool) -> Optimizer:
        """The optimizer with these variables. Without `by_owner`, all slots count as weight 0's."""
        count = len(values) - len(self.roles)
        roles = [*(RATE if place else CALLS for place in range(count)), *self.roles]
        owners = [None] * count + [owner if by_owner else 0 for owner in self.owners]
        groups = defaultdict[Any, tuple[Entry, ...]](tuple)
        for place, (value, role, owner) in enumerate(zip(values, roles, owners, strict=False)):
            groups[owner] += (entry(place, getattr(value, "path", role), role, value.shape),)
        return Optimizer(self.rule, groups.pop(None, ()), dict(groups))


def entry(place: int, path: str, role: str, shape: Sequence[int]) -> Entry:
    """Loading casts each value, so all entries have the same words in place of a dtype."""
    return Entry(place, path, role, tuple(shape), "an array")
