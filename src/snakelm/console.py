"""Messages for the person at the terminal. They go to standard error; results go to output."""

from rich.console import Console

# No markup or emoji codes: paths and prompts are printed as they are.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


def warn(message: str) -> None:
    console.print(f"warning: {message}", style="yellow")
