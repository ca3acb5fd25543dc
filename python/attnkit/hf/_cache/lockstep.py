"""Finds a layer that has missed a step, as after an interrupt."""

from dataclasses import dataclass, field


def cut_short(whole: int) -> ValueError:
    return ValueError(
        f"PagedCache: a forward pass was cut short, so only {whole} tokens are whole: "
        "crop the cache to those, or reset it"
    )


def reordering_cut_short() -> ValueError:
    return ValueError("PagedCache: a change of its rows was cut short: reset it")


@dataclass
class Lockstep:
    """The *leader* is the first layer of a step. The others have to have the length that it had."""

    leader: int | None = None
    past: int | None = None  # the leader's length before its latest tokens
    tokens: int = 0  # how many those were
    written: set[int] = field(default_factory=set)  # the layers that have followed it
    exempt: set[int] = field(default_factory=set)  # those whose lengths are their own
    is_reordering: bool = False

    def check(self, layer: int, length: int, tokens: int) -> None:
        """Call it before a layer of this length takes more tokens."""
        if self.is_reordering:
            raise reordering_cut_short()
        if self.leader is None or self.leader == layer:
            self.leader, self.written = layer, set()
            self.past, self.tokens = None if layer in self.exempt else length, tokens
        elif layer in self.written or (length == 0 and tokens != self.tokens):
            self.exempt.add(layer)  # it runs twice in a step, or holds the keys of another sequence
        elif self.past is not None and self.past != length and layer not in self.exempt:
            raise cut_short(min(length, self.past))
        self.written.add(layer)

    def reset(self) -> None:
        self.leader, self.exempt, self.is_reordering = None, set(), False
