"""Clustering: k-means finds groups among the examples, and a prediction is a group's number."""

import dataclasses

from tff_jax.data.tasks.encoding import Encoding
from tff_jax.data.tasks.kinds.decoding import Columns, Outputs
from tff_jax.data.tasks.kinds.kind import EndedRun, Kind, Model, Models, NewModel


def of(inputs: Kind) -> Kind:
    """Returns the kind that clusters examples which the kind `inputs` fits and encodes."""
    return dataclasses.replace(
        inputs,
        model=lambda models, task, options: NewModel(None),  # The algorithm has the centroids.
        restore=_restore,
        decode=_decode,
        has_labels=False,
    )


def _restore(models: Models, run: EndedRun) -> Model:
    return models.nearest_centroid(run.weight("params"))


def _decode(encoding: Encoding, outputs: Outputs) -> Columns:
    """The outputs are the distances to the centroids."""
    return {"prediction": outputs.values.argmin(axis=1)}
