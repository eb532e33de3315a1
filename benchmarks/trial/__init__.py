"""A trial on architectures that no other test or benchmark uses. See ``__main__``."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
