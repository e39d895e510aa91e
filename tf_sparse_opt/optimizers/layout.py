"""`Layout`: what a Keras file records about the meaning of an optimizer's variables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_sparse_opt.keras3.weight_files import Store
from tf_sparse_opt.optimizers.rule_names import SCALER, SPLIT
from tf_sparse_opt.state.description import CALLS, RATE, Entry, Optimizer


class Layout(NamedTuple):
    """The meaning of an optimizer's saved variables. Files hold these fields in "layout"."""

    #: The rule name, as `rule_of` gives it. Empty if the file does not record it.
    rule: str = ""
    #: The role of each state variable, such as "m". The step count and the learning rate come
    #: before those variables, and are not listed.
    roles: Sequence[str] = ()
    #: For each role, the position of its weight among those that the optimizer was built with.
    #: None if it belongs to no weight, or if that is not known.
    owners: Sequence[int | None] = ()
    #: Whether a stock optimizer wrote the variables. Their roles are then unknown.
    stock: bool = False

    @classmethod
    def of(cls, store: Any) -> Layout:
        """Reads the layout from an optimizer's store. Only a stock optimizer writes none."""
        if (fields := Store(store).layout()) is None:
            return cls(stock=True)
        roles = fields["roles"]  # Format 1 records only the roles, but they reveal a wrapper.
        rule = SCALER if "dynamic_scale" in roles else SPLIT if roles == [SPLIT] else ""
        return cls(rule, roles, [None] * len(roles))._replace(**fields)

    def write(self, store: Any) -> None:
        Store(store).set_layout(self._asdict())

    def described(self, values: Sequence[Any], by_owner: bool) -> Optimizer:
        """Returns the description of an optimizer that has this layout, for `misfit`.

        `values` are its variables or their saved arrays, in order. With `by_owner=False`, all slots
        count as the first weight's, for a comparison with a file that does not record their
        weights.
        """
        count = len(values) - len(self.roles)
        roles = [*(RATE if place else CALLS for place in range(count)), *self.roles]
        owners = [None] * count + [owner if by_owner else 0 for owner in self.owners]
        groups = defaultdict[Any, tuple[Entry, ...]](tuple)
        for place, (value, role, owner) in enumerate(zip(values, roles, owners, strict=False)):
            groups[owner] += (entry(place, getattr(value, "path", role), role, value.shape),)
        return Optimizer(self.rule, groups.pop(None, ()), dict(groups))


def entry(place: int, path: str, role: str, shape: Sequence[int]) -> Entry:
    """Describes a variable without its dtype, which need not match since loading casts values."""
    return Entry(place, path, role, tuple(shape), "an array")
