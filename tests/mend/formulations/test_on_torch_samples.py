"""The formulations on PyTorch's own samples, which have the odd arguments that we would forget."""

import contextlib
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opcheck.mend.formulations import formulations_for
from opcheck.mend.formulations.registry import ENTRIES

# Their other results are one choice among ties, or serve only a later op.
ONLY_FIRST = "sort topk kthvalue median nanmedian mode embedding_bag _linalg_det _linalg_solve_ex"
MOST_SAMPLES = 12
# Python functions that are not named like the op behind them.
OTHER_NAMES = "interpolate grid_sample conv_transpose2d inv solve"


class Comparing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.compared, self.wrong = set(), {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        family = op.overloadpacket.__name__.removesuffix("_forward_only")
        kept = slice(1 if family in ONLY_FIRST.split() or family == "_embedding_bag" else None)
        is_small = all(x.numel() < 5000 for x in args if torch.is_tensor(x))
        for formulation in formulations_for(op) if is_small else ():
            try:
                actual = tree_leaves(formulation.function(*args, **(kwargs or {})))[kept]
                expected = tree_leaves(result)[kept]
                torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
                self.compared.add(op)
            except NotImplementedError:
                pass
            except Exception as error:
                shown = [list(x.shape) if torch.is_tensor(x) else x for x in args]
                self.wrong.setdefault(str(op), f"{shown} {kwargs}: {' '.join(str(error).split())}")
        return result


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_formulation_differs_from_its_op():
    from torch.testing._internal.common_methods_invocations import op_db

    comparing = Comparing()
    names = {name.partition("::")[2].partition(".")[0] for name in ENTRIES} | {*OTHER_NAMES.split()}
    for info in op_db:
        spellings = {info.name.rpartition(".")[2], info.name.replace(".", "_")}
        if not spellings & names or torch.float64 not in info.supported_dtypes("cpu"):
            continue
        samples = list(itertools.islice(info.sample_inputs("cpu", torch.float64), 120))
        for sample in samples[:: 1 + len(samples) // MOST_SAMPLES]:
            # In inference mode, composite ops are seen whole.
            for mode in (contextlib.nullcontext, torch.inference_mode):
                with contextlib.suppress(Exception), mode(), comparing:
                    info(sample.input, *sample.args, **sample.kwargs)

    assert len(comparing.compared) > 150
    assert not comparing.wrong, "\n".join(
        f"{op} {why[:230]}" for op, why in comparing.wrong.items()
    )
