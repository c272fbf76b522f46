import subprocess
import sys
import time

SNAKELM = [sys.executable, "-m", "snakelm"]


def snakelm(*arguments, status=0, timeout=600, **options):
    """Run the command as a user would, and check its exit status."""
    command = [*SNAKELM, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def refused(*arguments, **options):
    """The message of a command that must fail cleanly."""
    message = snakelm(*arguments, status=1, **options).stderr
    assert "Traceback" not in message, message
    return message


def wait_until(condition, seconds=180, period=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(period)
