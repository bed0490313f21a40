"""A caller's metadata, as the log stores it."""

import warnings
from collections.abc import Mapping
from typing import Any

from eventpregel.core.errors import GraphWarning, UnstorableValueError
from eventpregel.core.values.secrets import hide_credentials
from eventpregel.core.values.trees import Codec, Tree


def encode_metadata(metadata: Mapping[str, Any] | None, codec: Codec) -> dict[str, Tree]:
    """Without its credentials. It only describes a run, so an unstorable entry stops nothing."""
    trees = {}
    for key, value in hide_credentials(metadata or {})[0].items():
        try:
            trees[str(key)] = codec.encode(value)
        except UnstorableValueError as error:
            error.key = f"metadata[{key!r}]"
            warnings.warn(f"{error} The run goes on without it.", GraphWarning, stacklevel=2)
    return trees
