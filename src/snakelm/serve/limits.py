"""What one request may ask for. docs/reference/serving.md states these."""

MOST_SAMPLES = 16  # n
MOST_CHOICES = 128  # prompts x n
MOST_STOPS, LONGEST_STOP = 16, 256
MOST_TOP_LOGPROBS = 20
BODY_SECONDS = 30  # for a request's body to arrive
DRAIN_SECONDS = 300  # for running requests to finish, after SIGTERM


def most_body_bytes(context_length: int) -> int:
    return 2**20 + 16 * context_length
