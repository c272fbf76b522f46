"""Snakemake writes a job's paths into its script with Python's repr.

A path with an apostrophe then stands in double quotes, where the shell would run its `$( )`.
"""

import shlex
from typing import Any


def quote_paths_for_the_shell() -> None:
    from snakemake_interface_executor_plugins import utils

    original = utils.format_cli_value

    def format_cli_value(value: Any, quote: bool = False, base64_encode: bool = False) -> str:
        if isinstance(value, str) and quote and not (base64_encode or utils.is_quoted(value)):
            return shlex.quote(value)
        return original(value, quote, base64_encode)

    utils.format_cli_value = format_cli_value
