"""The `snakelm` command. Each subcommand imports what it needs when it runs, so help is quick."""

import atexit
import gc
import os
import sys

import typer

from snakelm import __version__
from snakelm.cli import (
    convert,
    decode,
    doctor,
    evaluate,
    execute,
    gemm,
    generate,
    init,
    launch,
    mfu,
    plan,
    preprocess,
    run,
    serve,
    status,
    step,
    sync,
    train,
    ui,
    verify,
)
from snakelm.core.errors import UserError, explain

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COLLECTIONS_BETWEEN_FULL_ONES = 1000
PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}

app.command()(init.init)
app.command(context_settings=PASS_THROUGH, add_help_option=False)(run.run)
app.command(context_settings=PASS_THROUGH, add_help_option=False)(preprocess.preprocess)
app.command(context_settings={"allow_extra_args": True})(train.train)
app.command(context_settings={"allow_extra_args": True})(verify.verify)
app.command(context_settings={"allow_extra_args": True})(mfu.mfu)
app.command(context_settings={"allow_extra_args": True})(plan.plan)
app.command()(convert.convert)
app.command()(gemm.gemm)
app.command()(generate.generate)
app.command()(decode.decode)
app.command(cls=evaluate.Command)(evaluate.evaluate)
app.command()(serve.serve)
app.command()(doctor.doctor)
app.command()(status.status)
app.command("exec", context_settings=PASS_THROUGH | {"allow_interspersed_args": False})(
    execute.execute
)
app.command()(sync.sync)
app.command()(ui.ui)
app.command(hidden=True)(launch.launch)
app.command(hidden=True)(step.step)
app.command(hidden=True)(serve.serve_job)


@app.callback(invoke_without_command=True)
def options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """From a corpus to a trained language model, generated text and an MFU report."""
    if version:
        print(f"snakelm {__version__}")
        raise typer.Exit


def main() -> None:
    # Held to ASCII, Python would garble prompts and file names. The setting counts only at start.
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    # Imports leave no garbage, and full collections among them cost a tenth of a start.
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_BETWEEN_FULL_ONES)
    atexit.register(gc.freeze)  # or Python spends a second on PyTorch's objects as it exits
    try:
        app(prog_name="snakelm")
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {explain(error)}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        sys.exit(
            "error: this Python has no PyTorch. Name an image or a Python that has it under "
            "`runtime` in config/site.yaml, and run the command as `snakelm exec COMMAND ...`."
        )
