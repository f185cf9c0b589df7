"""Waiting for a condition, with one time limit for all tests."""

import os
import time

# Only a test that fails ever waits this long.
PATIENCE = int(os.environ.get("RANKWARDEN_PATIENCE", 180))


def wait_for(condition, what="the condition"):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"gave up waiting for {what}"
        # Asking an API server twenty times a second takes the CPU from what is waited for.
        time.sleep(min(max(waited / 10, 0.05), 0.4) if "IMAGES" in os.environ else 0.05)
    return result
