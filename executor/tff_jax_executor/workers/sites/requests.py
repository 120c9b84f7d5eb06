"""What the server asks of the sites in one call: the terms, and each step's values."""

import dataclasses
import json
import secrets
import weakref
from collections.abc import Sequence

import numpy as np

from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.values import columns, held, remote
from tff_jax_executor.workers.sites import codec
from tff_jax_executor.workers.sites.attendance import Offer
from tff_jax_executor.workers.sites.outline import Outline
from tff_jax_proto.schemas.sites_pb2 import Compute, Input, Message, Terms, Value
from tff_jax_proto.sites import wire

_offers = weakref.WeakKeyDictionary[Plan, Offer]()  # The last of each.


class Requests:
    def __init__(self, plan: Plan, values: Values, everyone: Sequence[str], masked: bool) -> None:
        self._plan, self._values = plan, values
        self._own = {
            v: s for v, column in values.columns.items() if (s := remote.source_of(column))
        }
        self.sources = list(dict.fromkeys(self._own.values()))
        self.sites = list(self.sources[0].sites if self.sources else everyone)
        self._check_sites()
        self.memory = next((s for s in self.sources if isinstance(s, remote.Memory)), None)
        keeps = bool(self.memory and self.memory.is_renewed)
        self.outline = Outline(plan, self._own, masked, keeps)
        read = {var: self._own[var] for var in self.outline.per_client if var in self._own}
        self._data = [s for s in dict.fromkeys(read.values()) if s is not self.memory]
        abouts = [json.dumps(source.about, sort_keys=True) for source in self._data]
        terms = Terms(masked=masked, keeps=keeps, outline=self.outline.digest, sources=abouts)
        terms.inputs.extend(self._input(var, source) for var, source in read.items())
        self.offer = _offer(plan, terms.SerializeToString(deterministic=True))
        self._salt = secrets.randbits(wire.TOKEN_BITS)

    def _check_sites(self) -> None:
        if len(set(self.sites)) < len(self.sites):
            raise ValueError("A site can be in a cohort only once. Leave the repeats out.")
        everyone = np.arange(len(self.sites))
        are_whole = (np.array_equal(self._values.columns[v].starts, everyone) for v in self._own)
        if not all(are_whole) or any(list(s.sites) != self.sites for s in self.sources):
            raise ValueError("A call at sites takes the values of all of them. Don't index those.")
        if self._values.count != len(self.sites):
            raise ValueError(
                f"The call has {self._values.count} clients, and the sites are "
                f"{', '.join(self.sites)}. Give a value for each, in that order; or for data that "
                "is here, leave the sites' context."
            )

    def _input(self, var: Var, source: remote.Source) -> Input:
        number = None if source is self.memory else self._data.index(source)
        place = remote.place_of(self._values.columns[var])
        return Input(variable=self._plan.numbers[var], source=number, column=place)

    def _token(self, site: str) -> int:
        return self.memory.tokens[self.sites.index(site)] if self.memory else 0

    def _next_token(self, site: str) -> int:
        return ((self._token(site) >> wire.TOKEN_BITS) + 1) << wire.TOKEN_BITS | self._salt

    def renewed(self, present: Sequence[str]) -> remote.Memory:
        assert self.memory
        tokens = [self._next_token(n) if n in present else self._token(n) for n in self.sites]
        return dataclasses.replace(self.memory, tokens=tokens)

    def compute(self, site: str, step: int, known: set[str]) -> tuple[Message, list[np.ndarray]]:
        """`known` has the held values that the site has, and gets those that this sends it."""
        request = Compute(digest=self.offer.digest, step=step)
        request.details.extend(json.dumps(source.details) for source in self._data)
        request.run = max((source.run for source in self.sources), default="")
        request.memory, request.next_memory = self._token(site), self._next_token(site)
        given = {} if step else self._for_one(site)
        given |= {
            v: columns.to_rows(self._values.shared[v]) for v in self.outline.steps[step].shared
        }
        arrays = []
        for var, value in given.items():
            name = f"{value.dtype}{value.shape}{held.digest(value)}" if held.of(value) else ""
            own = [] if name in known else codec.encoded(value, var.type_signature)
            known.update([name] if name else [])
            request.values.append(
                Value(variable=self._plan.numbers[var], tensors=len(own), held=name)
            )
            arrays += own
        return Message(compute=request), arrays

    def _for_one(self, site: str) -> dict[Var, columns.Value]:
        given = {}
        for var in self.outline.per_client:
            column = self._values.columns[var]
            if var not in self._own:
                given[var] = column.item(self.sites.index(site))
            elif self.memory and self._own[var] is self.memory and not self._token(site):
                given[var] = self.memory.first[remote.place_of(column)]
        return given


def _offer(plan: Plan, terms: bytes) -> Offer:
    last = _offers.get(plan)
    if not (last and last.terms == terms):
        program = plan.function.to_proto().SerializeToString(deterministic=True)
        if len(terms) + len(program) > wire.MAX_OFFER_BYTES:
            raise ValueError(
                f"The program has {len(program):,} bytes, and sites take {wire.MAX_OFFER_BYTES:,}. "
                "Pass its large constants as arguments."
            )
        last = _offers[plan] = Offer(wire.digest(terms, program), terms, program)
    return last
