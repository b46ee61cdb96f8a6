"""The metrics in Prometheus's terms."""

from collections.abc import Iterator

from prometheus_client import Metric

from asyncguard._metrics.table import METRICS, Snapshot, load_buckets, loaders


def families(snapshot: Snapshot) -> Iterator[Metric]:
    for metric in METRICS:
        family = Metric(f"asyncguard_{metric.name}", metric.description, metric.kind)
        for labels, value in metric.readings(snapshot):
            family.add_sample(family.name + ("_total" if metric.kind == "counter" else ""), labels, value)
        yield family

    times = Metric("asyncguard_load_seconds", "How long loads took.", "histogram")
    for labels, loader in loaders(snapshot):
        for bound, count in load_buckets(loader).items():
            times.add_sample(f"{times.name}_bucket", {**labels, "le": bound}, count)
        times.add_sample(f"{times.name}_count", labels, loader.loads_ended)
        times.add_sample(f"{times.name}_sum", labels, loader.load_seconds)
    yield times
