"""How much a float16 or quantized file differs, and which layers cost it."""

from opcheck.results.base import Location, Number, Record


class OutputNoise(Record, frozen=True, kw_only=True):
    """The signal-to-noise ratio of one output."""

    name: str
    snr_db: Number
    worst_channel: str = ""
    """An index, such as ``[:, 4]``."""
    worst_channel_snr_db: Number | None = None


class LayerCost(Record, frozen=True, kw_only=True):
    """What one layer's rounding costs at the output."""

    module: str
    snr_db: Number
    """Of the output, if only this layer were narrow."""
    onnx_nodes: tuple[str, ...] = ()
    """The names for ``nodes_to_exclude`` or ``node_block_list``."""
    location: Location | None = None
    cause: str = ""
    """In a QDQ file that fails: ``clipped`` by a range that calibration missed, or ``coarse``."""


class Exclusion(Record, frozen=True, kw_only=True):
    """The one list for ``nodes_to_exclude`` or ``node_block_list``, and what it gives."""

    nodes: tuple[str, ...]
    needs_names: bool = False
    """Whether some nodes have no name, so that their first output's stands in."""
    snr_db: Number | None = None
    agreement: float | None = None
    count: int = 0
    """Of the user's inputs that those two were measured on."""
    size: int | None = None
    is_enough: bool | None = None


class PrecisionLoss(Record, frozen=True, kw_only=True):
    """The answer for a file that is meant to differ."""

    kind: str
    """``float16``, ``int8`` or ``int4``."""
    outputs: tuple[OutputNoise, ...] = ()
    layers: tuple[LayerCost, ...] = ()
    """Worst first."""
    exclusion: Exclusion | None = None
    """None for a file that passes."""
    cpu: str = ""
    saturates: bool = False
    """Whether this CPU's sums of int8 products overflow, and cost more than all rounding."""
