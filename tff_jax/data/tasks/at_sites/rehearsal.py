"""A simulation under the rules for what sites disclose: its clients answer the sites' survey."""

import copy
import dataclasses
import secrets

import numpy as np

from tff_jax.data._dataset import ClientId, FederatedData, is_central, only, rows_of, without_empty
from tff_jax.data._remote import Json
from tff_jax.data.readers.base import Options
from tff_jax.data.tasks import preparation
from tff_jax.data.tasks.at_sites import answers, survey
from tff_jax.data.tasks.at_sites.holdings import SiteDataset
from tff_jax.data.tasks.at_sites.pooled import FederatedStatistics
from tff_jax.data.tasks.at_sites.questions import Panel, Shapes
from tff_jax.data.tasks.columns import labels
from tff_jax.data.tasks.findings import TaskOptions
from tff_jax.data.tasks.preparation import Prepared, Splits
from tff_jax_proto.sites.circles import MOST_SITES, Circle, Rules


class _Clients(Panel):
    def __init__(self, holdings: list[SiteDataset], rules: Rules) -> None:
        super().__init__(list(map(str, range(len(holdings)))), rules)
        self._holdings = holdings

    def ask(self, about: Json, shapes: Shapes) -> dict[str, np.ndarray]:
        secret = secrets.token_bytes(32)
        each = [
            answers.answer(holdings, about, Circle(secret, self.sites, place, self.rules))
            for place, holdings in enumerate(self._holdings)
        ]
        return {name: np.sum([own[name] for own in each], axis=0) for name in shapes}


def prepare(splits: Splits, options: Options, wishes: TaskOptions, min_people: int) -> Prepared:
    """Fewer than three clients are taken for sites that have all agreed to be so few."""
    clients = without_empty(splits.train).ids
    if is_central(splits.train) or len(clients) > MOST_SITES or wishes.processor:
        raise ValueError(
            f"--min-people simulates sites, so it needs a table or arrays with 1 to {MOST_SITES} "
            "clients of their own. Give a file for each site, or name its --client-column."
        )
    division = preparation.divide(splits, options, wishes)
    reading = survey.reading_of(Options(), wishes)
    if division.has_own_test:
        reading["test_fraction"] = 0.0
    tested = division.study.test if division.has_own_test else None
    holdings = [_holdings(splits.train, tested, client, options) for client in clients]
    facts = FederatedStatistics(
        _Clients(holdings, Rules(min_people, min(Rules().sites, len(clients)))), reading
    )
    study, encoding = survey.studied(facts, options, wishes)
    sets = [division.study.train, division.study.test]
    train, test = (_as_at_sites(labels.without_rare(data, encoding)) for data in sets)
    if not (division.has_own_test or facts.sizes[1]):
        test = only(test, np.zeros(test.sizes.sum(), bool))
    report = dataclasses.replace(
        study.report,
        client=division.study.report.client,
        test=division.study.report.test,
        holdout=division.study.report.holdout,
        person=division.study.report.person,
        sizes=None,
    )
    return Prepared(train, test, encoding, report, study.leaks)


def _holdings(
    train: FederatedData, test: FederatedData | None, client: ClientId, options: Options
) -> SiteDataset:
    """The options have been applied already, and nobody is told what one client notes."""
    has_test = test is not None and client in test and test.select([client]).sizes.any()
    own = Splits(train.select([client]), test.select([client]) if test and has_test else None)
    quiet = dataclasses.replace(options, known=copy.deepcopy(options.known))
    return SiteDataset(lambda _: own, quiet, lambda _: None)


def _as_at_sites(data: FederatedData) -> FederatedData:
    return FederatedData(data.ids, data.sizes, rows_of(data)._replace(is_as_at_sites=True))
