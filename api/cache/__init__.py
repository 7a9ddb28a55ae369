"""The disk cache: a compile's plan and code, never its weights or anything made from them."""

import logging
import os
import pickle
from collections.abc import Callable
from typing import TypeVar, cast

from eggfuse.cache import entries, keys, pickling
from eggfuse.egraph.graph import Graph
from eggfuse.options import Options
from eggfuse.progress import Progress

T = TypeVar("T")

_LOG = logging.getLogger("eggfuse")


def cached(graph: Graph, options: Options, progress: Progress, make: Callable[[], T]) -> T:
    """What `make` returns, or what it returned for an equal graph and options in any process."""
    if os.environ.get("EGGFUSE_DISABLE_CACHE", "") not in ("", "0"):
        return make()
    with progress.stage("cache"):
        try:
            key = keys.key(graph, options)
        except keys.Uncacheable as reason:
            _LOG.info("Not using the disk cache: %s", reason)
            key = None
        if key and (data := entries.read(key)):
            try:
                return cast(T, pickling.loads(data, graph))
            except Exception as error:  # whatever is wrong with an entry, compiling mends it
                _LOG.info("Replacing the cache entry %s: %r", key, error)
    made = make()
    if key:
        try:
            entries.write(key, pickling.dumps(made, graph))
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            _LOG.info("Not using the disk cache: %s", error)
    return made
