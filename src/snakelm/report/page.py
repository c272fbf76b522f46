"""report.html: one file that needs no network and no scripts.

Each section is a template in templates/run/. One that has nothing to show is left out.
"""

import math
from typing import NamedTuple

from snakelm.config import dump_run
from snakelm.report import wording
from snakelm.report.charts import loss_chart, scores_chart, throughput_chart
from snakelm.report.html import render
from snakelm.report.results import Results
from snakelm.report.schema import Metrics
from snakelm.tracking.records import GemmProfile, GemmTiming

SECTIONS = {
    "findings": "Findings",
    "questions": "Six questions",
    "loss": "Loss",
    "throughput": "Throughput",
    "time": "Where the time goes",
    "sweep": "Sweep",
    "products": "Matrix products",
    "memory": "Memory",
    "samples": "Samples",
    "provenance": "Provenance",
}


class ProductRate(NamedTuple):
    timing: GemmTiming
    flops: float | None  # a second, by the winning method
    share: float | None  # of the ceiling


def render_page(results: Results, metrics: Metrics) -> str:
    history, train = results.history, metrics.train
    speed = history.throughput()
    unigram_loss = train.unigram_val_loss if train else None
    untrained = "Training has not finished." if results.run.trains else "This run only generates."
    unfinite = [number for number, step in history.steps.items() if not math.isfinite(step.loss)]
    has_losses = len(unfinite) < len(history.steps)
    arithmetic = wording.mfu_sum(metrics)
    values = {
        **dict(metrics),
        "results": results,
        "speed": speed,
        "verdict": wording.learning_verdict(train) if train else untrained,
        "scores_verdict": wording.scores_verdict(train) if train else None,
        "mfu_sum": arithmetic and arithmetic.replace(" x ", " \N{MULTIPLICATION SIGN} "),
        "unfinite_steps": unfinite,
        "loss_chart": loss_chart(history, unigram_loss) if has_losses else None,
        "scores_chart": scores_chart(history) if history.scores else None,
        "throughput_chart": throughput_chart(history, speed) if speed else None,
        "products": _product_rates(results.profile) if results.profile else [],
        "settings": dump_run(results.run),
    }
    bodies = {key: render(f"run/{key}.html", **values).strip() for key in SECTIONS}
    sections = [(key, SECTIONS[key], body) for key, body in bodies.items() if body]
    return render("report.html", sections=sections, **values)


def _product_rates(profile: GemmProfile) -> list[ProductRate]:
    ceiling, rates = profile.ceiling_flops.get(profile.dtype), []
    for each in profile.products:
        seconds = each.milliseconds.get(each.winner, 0) / 1000
        flops = 2 * each.count * each.m * each.k * each.n / seconds if seconds else None
        rates.append(ProductRate(each, flops, flops / ceiling if flops and ceiling else None))
    return rates
