"""Every remedy of ``fix``. For each failure they are asked in this order, mildest first.

To add one, write a generator in a file here, and import and list it below. It gets one ``Failure``
and the ``Trial`` that showed it, and yields builds that may be rid of it, best first, or nothing:

- For another file, whoever made it: ``trial.with_file(done, path)``.
- For a step of the export: ``trial.build.planned(done, snippet, **fields_of_Plan)``. To change the
  model's code, give ``module=`` a changed copy, or ``while_capturing=`` patches.
- For the example, the settings or the signature: ``trial.build.changed(done, snippet, ...)``.
- For a means that has failed: ``Refusal(means, why)``, which the report shows, as it does an error.

    def without_doc_strings(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
        if trial.file and "doc_string" in failure.finding.quoted_error:
            model = storage.load(trial.file)
            model.graph.doc_string = None
            yield trial.with_file("written without its doc string", trial.tools.save(model))

A remedy proves nothing itself: the loop checks each build against the user's own module.
``trial.export`` has the graphs of a ``dynamo=True`` export. Call ``trial.tools.step`` between slow
steps, for the time limit. ``check`` offers only the remedies in ``advice.CURES``.
"""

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
    nodes.converted_subgraphs,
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
    runtime.other_scatters,
    runtime.other_nodes,
    shipped.grafts,
    runtime.simpler_file,
)
