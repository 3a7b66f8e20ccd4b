"""Ways to run one function as every worker of a store."""

import thinwire as tw
from ranks import in_threads


def with_store(workers, body, mode="sync", **options):
    """``body(store)`` for each rank of an in-process group."""

    def run(group):
        with tw.ParameterStore(group, mode, **options) as store:
            return body(store)

    return in_threads(workers, run)
