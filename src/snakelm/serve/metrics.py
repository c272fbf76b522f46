"""What /metrics shows."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from snakelm.infer.scheduler import Scheduler

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, words: str, *labels: str) -> Counter:
            return Counter(f"snakelm_{name}", words, labels, registry=registry)

        def gauge(name: str, words: str, read: Callable[[], float]) -> None:
            Gauge(f"snakelm_{name}", words, registry=registry).set_function(read)

        self.responses = counter("responses", "Responses, by HTTP status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts.")
        self.cached_tokens = counter("cached_tokens", "Of those, found in the prefix cache.")
        self.completion_tokens = counter("completion_tokens", "Tokens that were generated.")
        self.first_token_seconds = Histogram(
            "snakelm_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        slots = scheduler.slots
        gauge("running", "Choices in the running batch.", lambda: len(scheduler.running))
        gauge("waiting", "Choices that wait for room.", lambda: len(scheduler.waiting))
        gauge("kv_cache_tokens", "The size of the KV cache.", lambda: slots.count)
        gauge("kv_cache_free_tokens", "Of that, what no choice has reserved.", lambda: slots.free)
