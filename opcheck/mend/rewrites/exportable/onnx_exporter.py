"""Two steps of ``torch.onnx.export`` raise on valid graphs that have branches or loops."""

import functools
from typing import Any


@functools.cache
def prepare() -> None:
    """For the rest of the process, since they run after the model has. No other export changes."""
    from torch.onnx._internal.exporter import _constants, _ir_passes
    from torch.onnx._internal.fx.passes.type_promotion import InsertTypePromotion

    set_version, promote = _ir_passes._maybe_set_opset_version, InsertTypePromotion._run

    def with_one_version(opset_imports: dict[str, int], domain: str, version: int | None) -> None:
        """A loop and a branch inside it would import two versions of their domain."""
        is_local = domain == _constants.LOCAL_FUNCTION_DOMAIN
        set_version(opset_imports, domain, None if is_local else version)

    def without_new_sizes(step: Any) -> Any:
        """A branch would take the unknown sizes before it for its own."""
        with step.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            return promote(step)

    _ir_passes._maybe_set_opset_version = with_one_version
    InsertTypePromotion._run = without_new_sizes  # type: ignore[assignment,method-assign]
