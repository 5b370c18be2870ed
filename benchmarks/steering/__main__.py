"""Compares `rho="held_out"` and `"auto"` with the plain optimiser and with a tuned SAM."""

from benchmarks.accuracy import report
from benchmarks.common.tables import markdown
from benchmarks.steering import tables
from benchmarks.steering.tasks import TASKS

if __name__ == "__main__":
    report.main(
        __doc__,
        lambda store, names: markdown(tables.HEADER, tables.rows(store.folder, names)),
        list(TASKS),
        choices=TASKS,
        results=tables.PUBLISHED,
    )
