"""Kernels that store their accumulators in a buffer, and apply the epilogue in a second pass."""

from abc import abstractmethod
from collections.abc import Iterable

from ..._common.aliases import Array, DType, Shape
from ..._common.device import Device, Kernel
from ..._common.epilogue import IDENTITY_ACTIVATION, IDENTITY_EPILOGUE, Epilogue
from ..._common.geometry import make_identity_geometry
from ..._common.problem import Primitive, Problem, get_accumulator_dtype
from ..._rewrites.buffers import allocate_buffer, compute_buffer_bytes, ensure_workspace
from ..._rewrites.rewrite import RewriteKernel


def get_result_shape(problem: Problem) -> Shape:
    geometry = problem.geometry
    return (geometry.output_shape, geometry.input_shape, geometry.weight_shape)[problem.primitive]


def compute_accumulator_bytes(problem: Problem) -> int:
    """The size of a buffer for the accumulators of the whole result."""
    return compute_buffer_bytes(get_accumulator_dtype(problem.dtype), get_result_shape(problem))


def is_identity_epilogue(epilogue: Epilogue, out: Array) -> bool:
    """Whether `epilogue` only rounds the accumulators to a floating-point `out`."""
    return (
        epilogue.bias is None
        and epilogue.residual is None
        and epilogue.activation == IDENTITY_ACTIVATION
        and out.dtype.kind not in "biu"
    )


def split_first_axis(array: Array, part_count: int) -> Array:
    """A view of `array` with a new first axis, which indexes equal parts of the old first axis."""
    return array.reshape(part_count, -1, *array.shape[1:])


class EpilogueKernel:
    """Applies an epilogue to an array of any of `shapes`, as a depthwise layer of unit weights."""

    def __init__(
        self, device: Device, shapes: Iterable[Shape], dtype: DType, channels_last: bool
    ) -> None:
        self.device, self.kernels = device, {}
        for geometry in map(make_identity_geometry, shapes):
            layouts = (channels_last, channels_last)
            problem = Problem(Primitive.FORWARD, geometry, dtype, "strict", *layouts)
            self.kernels[geometry.input_shape] = device.plan(problem)

    @property
    def workspace_bytes(self) -> int:
        return max(kernel.workspace_bytes for kernel in self.kernels.values())

    def run(self, accumulators: Array, out: Array, epilogue: Epilogue, workspace: Array) -> None:
        ones = self.device.ones((accumulators.shape[1], *[1] * (accumulators.ndim - 1)))
        self.kernels[accumulators.shape].run(accumulators, ones, out, epilogue, workspace)


class UnfusedKernel(RewriteKernel):
    """Computes `problem` in `call_count` calls of `kernel`, which cannot apply the epilogue."""

    def __init__(self, device: Device, problem: Problem, kernel: Kernel, call_count: int) -> None:
        super().__init__(device, kernel)
        self.problem, self.call_count = problem, call_count
        self.compute_dtype = get_accumulator_dtype(problem.dtype)
        self.accumulator_bytes = compute_accumulator_bytes(problem)
        is_forward = problem.primitive is Primitive.FORWARD
        self.channels_last = problem.y_channels_last if is_forward else problem.x_channels_last
        shapes = [get_result_shape(problem)]
        self.epilogue_kernel = EpilogueKernel(
            device, shapes, self.compute_dtype, self.channels_last
        )

    @property
    def workspace_bytes(self) -> int:
        inner_bytes = max(self.kernel.workspace_bytes, self.epilogue_kernel.workspace_bytes)
        return self.accumulator_bytes + inner_bytes

    @abstractmethod
    def iterate_calls(
        self, first: Array, second: Array, accumulators: Array
    ) -> Iterable[tuple[Array, Array, Array]]:
        """The two operands and the result of each call of `kernel`, as views of the arguments."""

    def compute_accumulators(
        self,
        first: Array,
        second: Array,
        accumulators: Array,
        workspace: Array | None,
        accumulate: bool = False,
    ) -> None:
        """Writes the convolution to `accumulators`, or adds it to them if `accumulate`."""
        for inner_first, inner_second, result in self.iterate_calls(first, second, accumulators):
            epilogue = Epilogue(residual=result) if accumulate else IDENTITY_EPILOGUE
            self.kernel.run(inner_first, inner_second, result, epilogue, workspace)

    def allocate_accumulators(self, workspace: Array, shape: Shape) -> tuple[Array, Array]:
        return allocate_buffer(workspace, shape, self.compute_dtype, self.channels_last)

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        is_identity = is_identity_epilogue(epilogue, out)
        if self.call_count > 1 or not is_identity:
            workspace = ensure_workspace(self.device, workspace, self.workspace_bytes)
        if is_identity:
            self.compute_accumulators(first, second, out, workspace)
            return
        accumulators, workspace = self.allocate_accumulators(workspace, out.shape)
        self.compute_accumulators(first, second, accumulators, workspace)
        self.epilogue_kernel.run(accumulators, out, epilogue, workspace)
