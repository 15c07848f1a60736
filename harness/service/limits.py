"""What the service accepts."""

from dataclasses import dataclass

MAX_BODY_BYTES = 16 * 2**20
MAX_BATCH = 256
MAX_CASES = 64
MAX_CONNECTIONS = 4096
MAX_IDS = 10_000
MAX_KEY_CHARS = 200
MAX_WAIT_S = 600
RETRY_AFTER_S = 1
TOKEN_S = 20  # from a connection's start until its first request with the token
TRANSFER_S = 60  # for a body to arrive, and for an answer to be read


@dataclass(frozen=True)
class Limits:
    """Those that the operator chooses."""

    queue: int
    timeout_s: float
    keep_s: float

    @property
    def batch(self) -> int:
        return min(MAX_BATCH, self.queue)
