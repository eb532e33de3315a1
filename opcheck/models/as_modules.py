"""Programs in the shape of modules, so that one reference serves both."""

from typing import Any

import torch

from opcheck.exporter.private import pytree
from opcheck.fx import source
from opcheck.fx.program import Program
from opcheck.results.base import Location


class Decomposed(torch.nn.Module):
    """The graph that is being exported."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program

    def forward(self, *args: Any, **kwargs: Any) -> list[Any]:
        return self._program.run(pytree.tree_leaves((args, kwargs)))


class Interpreted(torch.nn.Module):
    """A program has no running modules and lines, but its nodes remember them."""

    def __init__(self, program: torch.fx.GraphModule) -> None:
        super().__init__()
        self.program = program
        self.running: list[torch.fx.Node] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        running = self.running

        class Noting(torch.fx.Interpreter):
            def run_node(self, node: torch.fx.Node) -> Any:
                running[:] = [node]
                return super().run_node(node)

        leaves = pytree.tree_leaves((args, kwargs))
        outputs = Noting(self.program).run(*leaves, enable_io_processing=False)
        return self.program.graph.process_outputs(outputs)

    def place(self) -> tuple[str, Location | None]:
        if not self.running or self.running[0].op == "output":
            return "", None
        return source.module_of(self.running[0]), source.location_of(self.running[0])
