"""What every layer shares: static reasoning, and array helpers that suit every platform."""
