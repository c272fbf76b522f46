"""report.html: one file that needs no network and no scripts."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from snakelm.config import dump_run
from snakelm.report import wording
from snakelm.report.charts import loss_chart, throughput_chart
from snakelm.report.metrics import Metrics
from snakelm.report.results import Results


def render_page(results: Results, metrics: Metrics) -> str:
    environment = Environment(
        loader=PackageLoader("snakelm.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for word in (wording.figure, wording.loss, wording.percent, wording.scaled, wording.duration):
        environment.filters[word.__name__] = word
    history, train = results.history, metrics.train
    speed = history.throughput()
    unigram_loss = train.unigram_val_loss if train else None
    untrained = "Training has not finished." if results.run.trains else "This run only generates."
    return environment.get_template("report.html").render(
        results=results,
        metrics=metrics,
        speed=speed,
        verdict=wording.learning_verdict(train) if train else untrained,
        mfu_sum=wording.mfu_sum(metrics),
        loss_chart=loss_chart(history, unigram_loss) if history.steps else None,
        throughput_chart=throughput_chart(history, speed) if speed else None,
        settings=dump_run(results.run),
    )
