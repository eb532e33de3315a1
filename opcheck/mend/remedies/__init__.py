"""Every remedy of ``fix``. For each failure they are asked in this order, mildest first."""

from opcheck.mend.remedies import (
    arguments,
    graph,
    nodes,
    optimizer,
    other_exporter,
    randomness,
    stand_ins,
    state,
)
from opcheck.mend.rewrites.remedy import rewritten_source
from opcheck.mend.runtime import remedies as runtime
from opcheck.mend.shipped import remedies as shipped
from opcheck.mend.trial import Remedy

REMEDIES: tuple[Remedy, ...] = (
    nodes.other_translations,
    optimizer.true_shapes,
    optimizer.fewer_optimizations,
    state.explicit_state,
    randomness.random_ops,
    randomness.lasting_dropout,
    stand_ins.followed_data,
    stand_ins.formulated_calls,
    stand_ins.unconverted_modules,
    graph.fewer_decompositions,
    graph.another_capture,
    graph.strict_capture,
    arguments.registered_containers,
    arguments.larger_example,
    rewritten_source,
    other_exporter.dynamo,
    other_exporter.torchscript,
    runtime.readable_format,
    shipped.barriers,
    shipped.fewer_declarations,
    shipped.other_scales,
    runtime.other_nodes,
    shipped.grafts,
    runtime.simpler_file,
)
