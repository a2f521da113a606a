"""A stand-in for a CUDA graph on the CPU: it repeats recorded operations, and never the Python round them."""

from collections.abc import Callable

import torch

from hotloop.runtime.graphs import Captured
from hotloop.runtime.tape import Recorder
from hotloop.trees import Tree


class Recorded(Captured):
    def _needs_graph(self) -> bool:
        return True

    def _record(self, inputs: tuple[Tree, ...]) -> tuple[Callable[[], None], Tree]:
        recorder = Recorder(self.name)
        with recorder.watching():
            outputs = self.fn(*inputs)
        launches = [operation for operation in recorder.tape if not operation.is_view]

        @torch.inference_mode()
        def replay() -> None:
            for operation in launches:
                operation.repeat()

        return replay, outputs
