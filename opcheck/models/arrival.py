"""Waiting for the exported file on a thread, so that its runtime starts as soon as it is there."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from opcheck.models.candidates import Host, OnnxCandidate
from opcheck.models.route import ExportFailure
from opcheck.models.shipment import Shipment

InputSets = Sequence[Sequence[Any]]


class Arrival:
    """If the host has a worker of its own, that runs the file while the nodes are being checked."""

    def __init__(self, host: Host, receive: Callable[[], Shipment], has_own_worker: bool) -> None:
        self._host, self._receive, self._has_own_worker = host, receive, has_own_worker
        self._expected: Future[InputSets] = Future()
        self._shipped: Future[OnnxCandidate | ExportFailure] = Future()
        threading.Thread(target=self._deliver, name="opcheck-load", daemon=True).start()

    def expect(self, input_sets: InputSets) -> None:
        """The first inputs that the file will be run on."""
        if not self._expected.done():
            self._expected.set_result(input_sets)

    def result(self) -> OnnxCandidate | ExportFailure:
        self.expect(())
        return self._shipped.result()

    def _deliver(self) -> None:
        try:
            self._shipped.set_result(self._open(self._receive()))
        except Exception as error:
            self._shipped.set_exception(error)

    def _open(self, shipment: Shipment) -> OnnxCandidate | ExportFailure:
        if isinstance(shipment, Exception):
            raise shipment
        if isinstance(shipment, ExportFailure):
            return shipment
        shipped = self._host.load(shipment)
        if self._has_own_worker:
            # The run that follows meets any error again, and reports it.
            with contextlib.suppress(Exception):
                shipped.run_ahead(self._expected.result())
        return shipped
