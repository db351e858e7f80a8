"""CUDA graphs. Without them, a step waits for the host to launch each of its kernels."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

WARMUP_CALLS = 2  # they create what cannot be created in a graph, such as the optimizer's state

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


class GraphedFunction(Generic[Inputs, Outputs]):
    """Runs `function` a few times, then captures its kernels and only replays them.

    Its argument is a collection of tensors with fixed shapes. A replay overwrites earlier outputs.
    """

    def __init__(
        self,
        function: Callable[[Inputs], Outputs],
        device: torch.device,
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        self.function, self.device, self.generators = function, device, generators
        self._stream, self._graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        self._call_count = 0

    def __call__(self, inputs: Inputs) -> Outputs:
        self._call_count += 1
        if self._call_count <= WARMUP_CALLS:
            return self._warm_up(inputs)
        if self._call_count == WARMUP_CALLS + 1:
            self._capture_graph(inputs)
        for static_input, tensor in zip(self._static_inputs, tree_leaves(inputs), strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        return self._outputs

    def _warm_up(self, inputs: Inputs) -> Outputs:
        """Run on the stream of the capture, for which cuBLAS and autograd keep state."""
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            outputs = self.function(inputs)
        torch.cuda.synchronize(self.device)
        return outputs

    def _capture_graph(self, inputs: Inputs) -> None:
        static_inputs = tree_map(Tensor.clone, inputs)
        self._static_inputs = tree_leaves(static_inputs)
        for generator in self.generators:
            self._graph.register_generator_state(generator)
        # Other threads, such as a logger's, may call CUDA meanwhile.
        capture = torch.cuda.graph(
            self._graph, stream=self._stream, capture_error_mode="thread_local"
        )
        with _disable_gc(), capture:  # freeing an earlier graph during a capture is an error
            self._outputs = self.function(static_inputs)


@contextmanager
def _disable_gc() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphStrategy(SingleDeviceStrategy):
    """Replays the module's `training_step`, including its backward passes and updates.

    Steps that run different kernels must differ in `get_graph_key`.
    """

    def __init__(self, device: torch.device, get_graph_key: Callable[[], Hashable]) -> None:
        super().__init__(device)
        self.get_graph_key = get_graph_key
        self._graphs: dict[Hashable, GraphedFunction[Any, Any]] = {}
        self._learning_rate: Tensor | None = None
        self._last_learning_rate = self._updates_per_step = 0

    def training_step(self, *args: Any, **kwargs: Any) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if (key := self.get_graph_key()) not in self._graphs:
            self._graphs[key] = GraphedFunction(self._run_step, self.root_device)
        self._update_learning_rate()
        first_update = trainer.global_step
        self._graphs[key](args)
        if trainer.global_step > first_update:
            self._updates_per_step = trainer.global_step - first_update
            return
        # A replay runs no Python, so Lightning has not counted the optimizer steps.
        progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        for _ in range(self._updates_per_step):
            progress.increment_ready()
            progress.increment_completed()

    def teardown(self) -> None:
        self._graphs.clear()  # frees their memory
        super().teardown()

    def _run_step(self, args: tuple[Any, ...]) -> None:
        with self._use_tensor_learning_rate():
            super().training_step(*args)

    def _update_learning_rate(self) -> None:
        learning_rate = self.optimizers[0].param_groups[0]["lr"]
        if self._learning_rate is None:
            self._learning_rate = torch.tensor(learning_rate, device=self.root_device)
        elif learning_rate != self._last_learning_rate:
            self._learning_rate.fill_(learning_rate)
        self._last_learning_rate = learning_rate

    @contextmanager
    def _use_tensor_learning_rate(self) -> Iterator[None]:
        """A graph would keep a float constant. Schedulers and checkpoints still see the float."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        for group in groups:
            group.update(
                lr=self._learning_rate, capturable=torch.cuda.is_current_stream_capturing()
            )
        try:
            yield
        finally:
            for group in groups:
                group.update(lr=self._last_learning_rate, capturable=False)
