"""What the SARIF writer and reader agree on."""

TOOL = "opcheck"
FORMAT_VERSION = 1
ROOT = "SRCROOT"
SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
KINDS = {"pass": "pass", "bypass": "notApplicable", "fail": "fail"}
BASELINE_STATES = {"new": "new", "lost": "updated", "fixed": "absent"}

# The viewer prints a list of objects as "[object Object]", but an object as JSON.
DETAILS = "details"
DETAIL_KEYS = ("findings", "onnx")
