"""Filling in the templates. Whatever is not marked safe there is shown as text."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from snakelm.report import wording

_WORDS = (
    wording.figure,
    wording.whole,
    wording.rounded,
    wording.parameters,
    wording.numbered,
    wording.loss,
    wording.score,
    wording.score_name,
    wording.scored,
    wording.metric_name,
    wording.percent,
    wording.signed,
    wording.scaled,
    wording.memory,
    wording.duration,
)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def render_sections(
    template: str, folder: str, titles: Mapping[str, str], values: Mapping[str, Any]
) -> str:
    """Each section is a template in `folder`. One that has nothing to show is left out."""
    bodies = {key: render(f"{folder}/{key}.html", **values).strip() for key in titles}
    sections = [(key, titles[key], body) for key, body in bodies.items() if body]
    return render(template, sections=sections, **values)


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("snakelm.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {word.__name__: word for word in _WORDS}
    environment.filters |= {"prose": _prose, "width": _width, "times": _times}
    return environment


def _prose(text: str) -> Markup:
    """Plain text, in which what stands between backticks is code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _times(text: str) -> str:
    return text.replace(" x ", " \N{MULTIPLICATION SIGN} ")


def _width(share: float) -> str:
    """As a CSS length that stays inside its track."""
    return f"{min(max(share, 0), 1):.2%}"
