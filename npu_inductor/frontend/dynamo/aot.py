"""Turns Dynamo's graph into functional ATen graphs, forward and backward, by way of AOTAutograd."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta, ViewAndMutationMeta
from torch._guards import TracingContext, detect_fake_mode

from npu_inductor.frontend import decompositions, higher_order_ops, input_views, limits, weight_shapes, whole_attention
from npu_inductor.frontend.decompositions import result_strides
from npu_inductor.frontend.dynamo import (
    autograd_fast_path,
    double_backward,
    freezing,
    guards,
    input_aliasing,
    min_cut,
    rng_seeds,
    torch_api,
    vendor_edits,
)
from npu_inductor.frontend.dynamo.torch_api import Compiled
from npu_inductor.options import Options
from npu_inductor.plan.reasons import Reason, Unsupported
from npu_inductor.runtime.executor import Executable, with_restrided_inputs

_Build = Callable[[fx.GraphModule, dict[int, torch.Tensor]], Executable]
_Compiler = Callable[[fx.GraphModule, Sequence[torch.Tensor]], Compiled]


class RunsEagerly(Unsupported):
    """Raised for a graph of Dynamo's that no plan can stand in for."""


def compile_graphs(module: fx.GraphModule, inputs: Sequence[object], build: _Build, options: Options) -> Compiled:
    """Traces Dynamo's graph, and hands each ATen graph and its frozen inputs to `build`.

    A backward may come later, on any thread. Raises `RunsEagerly` if the whole graph has to run eagerly.
    """
    limits.check(module)
    _check_inputs(inputs)
    compilers = _Compilers(guards.tensor_arguments(module, inputs), inputs, build, options.freezing)
    wrapped = trace(module, inputs, compilers.training, compilers.inference, options)
    if not compilers.built:
        return compilers.unwrapped or wrapped
    wrapped = double_backward.refusing(wrapped, inputs)
    if compilers.plain_metadata:
        return autograd_fast_path.with_fast_path(wrapped, compilers.plain_metadata, compilers.built)
    return wrapped


def _check_inputs(inputs: Sequence[object]) -> None:
    """Refuses the tensors whose value is more than their memory, and which tracing takes for plain ones."""
    guards.require_same_dual_level()
    if torch.autograd.forward_ad._current_level >= 0:
        raise RunsEagerly(Reason.DTYPE, "forward-mode AD is on, and kernels carry no tangents")
    # Dynamo's guard on a tensor's dispatch keys tells these from others.
    if any(isinstance(value, torch.Tensor) and value._is_zerotensor() for value in inputs):
        raise RunsEagerly(Reason.DTYPE, "an input is zero by a flag, and has no memory")


@dataclasses.dataclass
class _Compilers:
    """Compiles the ATen graphs that come from one graph of Dynamo's, and keeps what was built."""

    arguments: Sequence[guards.Argument]
    example_inputs: Sequence[object]
    build: _Build
    freezes: bool
    built: list[autograd_fast_path.AotGraph] = dataclasses.field(default_factory=list)  # forward, then backward
    forward: Executable | None = None
    donatable: Sequence[int] = ()  # the backward's inputs that are no input or result of the user's
    # These are set only where AOTAutograd's wrappers would have nothing to do.
    unwrapped: Compiled | None = None
    plain_metadata: ViewAndMutationMeta | None = None

    def inference(self, graph: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Compiled:
        updated, frozen = self._guard_updates(inputs), {}
        if self.freezes and updated is not None and len(inputs) == len(self.example_inputs):
            with torch_api.outside_tracing():
                static = [given for given in self.arguments if torch_api.has_static_shape(inputs[given.position])]
                frozen = freezing.freeze(static, updated)
        if updated and (metadata := _fw_metadata()):
            # AOTAutograd makes such views anew. As results they would only keep the update from being done in place.
            input_views.return_views_of_inputs(graph.graph, viewed_inputs(metadata))
            graph.recompile()
        mark_static_inputs(graph)
        executable = self.build(graph, frozen)
        self.unwrapped = executable.function() if self._needs_no_wrappers(inputs) else None
        return boxed(executable.function(boxed=True))

    def training(self, graph: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Compiled:
        is_forward = not self.built
        if is_forward and (metadata := _fw_metadata()):
            mark_static_inputs(graph)
            self._guard_updates(inputs)
            self.plain_metadata = metadata if self._needs_no_wrappers(inputs) else None
            # torch would refuse to retain a graph that has any. We check at each call instead.
            self.donatable, metadata.bw_donated_idxs = metadata.bw_donated_idxs or [], []
        donated = [] if is_forward else _mark_donated(graph, self.donatable)
        executable = self.build(graph, {})
        self.forward = self.forward or executable
        executable.share_graph_memory(self.forward)
        function = executable.function(boxed=True) if is_forward else with_restrided_inputs(executable, donated)
        self.built.append(autograd_fast_path.AotGraph(executable.plan, function))
        return boxed(function)

    def _guard_updates(self, inputs: Sequence[torch.Tensor]) -> set[int] | None:
        """Guards how updated inputs overlap. Returns their positions, or None if AOTAutograd has renumbered them."""
        if not (metadata := _fw_metadata()):
            return None
        updated = {k for k, given in enumerate(metadata.input_info) if given.mutates_data or given.mutates_metadata}
        renumbered = len(metadata.input_info) != len(self.example_inputs)
        suspects = range(len(self.example_inputs)) if updated and renumbered else updated
        is_static = all(isinstance(value, torch.Tensor) and torch_api.has_static_shape(value) for value in inputs)
        if not input_aliasing.guard(self.arguments, suspects, renumbered, is_static):
            raise RunsEagerly(Reason.ARGUMENTS, "an updated input overlaps another one, but in another storage")
        return None if renumbered else updated

    def _needs_no_wrappers(self, inputs: Sequence[object]) -> bool:
        """Tells whether a call involves no mutation, aliasing, effect or subclass."""
        metadata, plain = _fw_metadata(), (torch.Tensor, torch.nn.Parameter, torch.SymInt, int)
        return (
            metadata is not None
            and len(inputs) == len(self.example_inputs)
            and all(type(value) in plain for value in self.example_inputs)
            and not any(x.mutates_data or x.mutates_metadata or x.mutates_storage_metadata for x in metadata.input_info)
            and all(result.output_type is OutputType.non_alias for result in metadata.output_info)
            and all(isinstance(result, PlainTensorMeta) for result in metadata.subclass_fw_graph_out_meta)
            and not (metadata.tokens or metadata.is_rng_op_functionalized)
            and metadata.grad_enabled_mutation is None
        )


def _fw_metadata() -> ViewAndMutationMeta | None:
    context = TracingContext.try_get()
    return context.fw_metadata if context else None


def mark_static_inputs(forward: fx.GraphModule) -> None:
    """Notes on the placeholders which inputs keep their address from call to call."""
    metadata = _fw_metadata()
    static = {len(metadata.tokens) + position for position in metadata.static_input_indices} if metadata else set()
    for position, node in enumerate(forward.graph.find_nodes(op="placeholder")):
        node.meta.setdefault(torch_api.STATIC_ADDRESS, position in static)


def _storage(node: fx.Node) -> object:
    value = node.meta.get("val")
    return value.untyped_storage() if isinstance(value, torch.Tensor) and value.layout is torch.strided else node


def _mark_saved_parameters(forward: fx.GraphModule, backward: fx.GraphModule, static: Iterable[int]) -> None:
    """Notes which of a backward's inputs are static inputs of its forward, or views of them."""
    given = forward.graph.find_nodes(op="placeholder")
    kept = {_storage(given[position]) for position in static if position < len(given)}
    for node in backward.graph.find_nodes(op="placeholder"):
        node.meta = {**node.meta, torch_api.STATIC_ADDRESS: _storage(node) in kept}


def _mark_donated(backward: fx.GraphModule, positions: Sequence[int]) -> list[int]:
    """Notes which of these inputs have their memory to themselves and are only read, and returns their positions."""
    given = backward.graph.find_nodes(op="placeholder")
    sharers = Counter(map(_storage, given))
    updated = {
        node.args[0] for node in backward.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    }
    donated = [k for k in positions if sharers[_storage(given[k])] == 1 and given[k] not in updated]
    for position in donated:
        given[position].meta[torch_api.DONATED] = True
    return donated


def viewed_inputs(metadata: ViewAndMutationMeta) -> dict[int, int]:
    """Maps the position of each of a forward's results that views an input to that input's."""
    tokens = len(metadata.tokens)
    return {
        position: tokens + result.base_idx
        for position, result in enumerate(metadata.output_info, start=tokens + metadata.num_mutated_inp_runtime_indices)
        if result.output_type in (OutputType.alias_of_input, OutputType.is_input) and result.base_idx is not None
    }


def boxed(function: Compiled) -> Compiled:
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


class _NeedsSeeds(Exception):
    """Raised if control flow that needs gradients draws random numbers, which only the traced graph shows."""


class _AliasLost(Exception):
    """Raised if a stride correction has made a copy of an output that AOTAutograd will rebuild as a view."""


def trace(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    training: _Compiler,
    inference: _Compiler,
    options: Options = Options(),  # noqa: B008
) -> Compiled:
    """Runs AOTAutograd, with one compiler for forwards and backwards and one for inference graphs.

    It traces again in two rare cases: with seeds for control flow, and without the corrections of strides.
    """
    has_seeds = False
    vendor_edits.narrow_casts(module)
    whole_attention.keep_whole(module, options)
    result_strides.correct_upsampling(module)

    def partition(joint: fx.GraphModule, inputs: object, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        if not has_seeds and rng_seeds.draws_in_control_flow(joint):
            raise _NeedsSeeds
        vendor_edits.pass_dropout_state(joint)
        forward, backward = min_cut.partition(joint, inputs, **settings)
        _mark_saved_parameters(forward, backward, settings.get("static_lifetime_input_indices") or ())
        return forward, backward

    def edited_inference(graph: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Compiled:
        vendor_edits.pass_dropout_state(graph)
        weight_shapes.fix_group_sizes(graph)
        return inference(graph, inputs)

    def checked_forward(graph: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Compiled:
        if result_strides.has_corrections(graph) and _loses_alias(graph):
            raise _AliasLost
        return training(graph, inputs)

    def attempt(forward: _Compiler) -> Compiled:
        # fx asks this setting of Inductor's whether a draw whose result is unused must stay.
        with torch._inductor.config.patch(fallback_random=options.random == "eager"):
            return aot_autograd(
                fw_compiler=forward,
                bw_compiler=training,
                inference_compiler=edited_inference,
                partition_fn=partition,
                decompositions=decompositions.while_tracing(options),
                keep_inference_input_mutations=True,
            )(module, example_inputs)

    def run() -> Compiled:
        with contextlib.suppress(_AliasLost):
            return attempt(checked_forward)
        with result_strides.suspended():
            return attempt(training)

    fake_mode = detect_fake_mode(example_inputs)
    if higher_order_ops.has_loops(module) and fake_mode and (env := fake_mode.shape_env):
        # torch's backward of a loop calls `.item()`, which 2.9 refuses by default.
        env.settings = dataclasses.replace(env.settings, allow_scalar_outputs=True)
    with contextlib.suppress(_NeedsSeeds):
        return run()
    devices = [value.device for value in example_inputs if isinstance(value, torch.Tensor)]
    with fake_mode or contextlib.nullcontext():
        seed = torch.empty((), dtype=torch.int64, device=max(devices, key=lambda device: device.type != "cpu"))
    rng_seeds.pass_seeds(module, seed)
    has_seeds = True
    return run()


def _loses_alias(forward: fx.GraphModule) -> bool:
    """Tells whether an output that AOTAutograd takes for a view of another has memory of its own.

    It finds the views in a pass that applies no decomposition, where a `reshape` may be one though eager's copies.
    """
    if not ((metadata := _fw_metadata()) and metadata.num_outputs_aliased_to_intermediates):
        return False
    # The user's outputs follow the tokens and the updated inputs. Then come the bases of views.
    returned = cast(Sequence[fx.Node], forward.graph.output_node().args[0])
    outputs = returned[len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices :]
    starts = {
        OutputType.alias_of_intermediate_base_is_user_output: 0,
        OutputType.alias_of_intermediate: metadata.num_outputs,
        OutputType.alias_of_intermediate_save_as_output: metadata.num_outputs,
    }
    return any(
        node.meta["val"].untyped_storage() is not outputs[start + info.base_idx].meta["val"].untyped_storage()
        for node, info in zip(outputs, metadata.output_info)
        if (start := starts.get(info.output_type)) is not None and info.base_idx is not None
    )
