"""Ways to compute one call otherwise. Each module's ``propose`` knows kinds of op, not faults.

A proposal need not be right: the search runs it in eager PyTorch, then exports and probes it.
"""

from opcheck.mend.means import (
    arguments,
    constants,
    decompositions,
    dtypes,
    empty_inputs,
    formulated,
    gathers,
    matrices,
    nans,
    parts,
    ranks,
    scalars,
    scalings,
    special_values,
)

TIERS = (
    (constants.propose, scalars.propose, arguments.propose, ranks.propose, scalings.propose),
    (formulated.propose, decompositions.propose, dtypes.propose_exact, parts.propose),
    (empty_inputs.propose, nans.propose, special_values.propose, gathers.propose),
    (formulated.propose_in_float32,),
    (matrices.propose, dtypes.propose_narrower),
    (dtypes.propose_narrowest,),
)
"""Within the first tier that has a cure, a clearly faster one wins, else the smallest."""
