"""What `/metrics` reports to Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxslide.engine.scheduler import Stats

_GAUGES = {
    "running": "Requests in a slot.",
    "waiting": "Requests that are not in a slot yet.",
    "prefix_bytes": "The size of the stored prefixes.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that came from a stored prefix.",
    "generated_tokens": "Tokens of replies.",
    "slots_offered": "Slots of each burst of decoding during which a request waited.",
    "slots_used": "Offered slots that held a request.",
}
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    """The engine's latest `stats`, beside what only the server knows."""

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.ended = Counter("jaxslide_requests", "By how they ended.", ["end"], registry=registry)
        self.errors = Counter("jaxslide_errors", "Failed calls.", ["status"], registry=registry)
        self.first_token = Histogram(
            "jaxslide_first_token_seconds",
            "From a call to a request's first token.",
            buckets=_SECONDS,
            registry=registry,
        )

    def collect(self) -> Iterator[Metric]:
        for family, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in meanings.items():
                yield family(f"jaxslide_{name}", meaning, value=getattr(self.stats, name))
