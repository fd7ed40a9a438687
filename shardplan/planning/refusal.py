"""The error for a step that does not fit."""

from __future__ import annotations

from collections.abc import Iterator

from shardplan.errors import ShardplanError
from shardplan.planning.memory_kinds import memory_by_kind
from shardplan.planning.naming import peak_contents
from shardplan.planning.solution import Solution
from shardplan.report.text import kinds_line
from shardplan.units import format_bytes

_MOST_LISTED = 6


def does_not_fit(solution: Solution, limit: int) -> ShardplanError:
    options = solution.program.options
    largest = "".join(
        f"\n  {format_bytes(live.bytes):>10}  {live.label}  {live.source}"
        for live in peak_contents(solution)[:_MOST_LISTED]
    )
    which = "smallest peak found" if solution.search else "predicted peak"
    error = ShardplanError(
        f"{options.name} does not fit in the memory limit of {format_bytes(limit)} a device: the "
        f"{which} is {format_bytes(solution.breakdown.memory.peak)}{_rewrites(solution)}. It holds "
        f"{kinds_line(memory_by_kind(solution))}. The largest values live at that peak:{largest}\n"
        f"{' '.join(_remedies(solution, limit))} This error's .plan is that plan, to inspect."
    )
    error.plan = options.as_plan and options.as_plan(solution)
    return error


def _rewrites(solution: Solution) -> str:
    rewrites, done = solution.problem.rewrites, []
    if rewrites.residuals and solution.program.options.recompute:
        done.append("recomputation")
    if rewrites.microbatches:
        done.append(f"{rewrites.microbatches.parts} microbatches")
    if rewrites.pipeline:
        done.append(f"a pipeline of {rewrites.pipeline.stages} stages")
    if rewrites.chunks:
        done.append("chunks")
    if rewrites.offloads:
        done.append("offload to the host")
    return f", with {', '.join(done)}" if done else ""


def _remedies(solution: Solution, limit: int) -> Iterator[str]:
    """Only options that have something to act on."""
    program, options = solution.program, solution.program.options
    if solution.search is None:
        yield "Try to pass search=True, which can also recompute values and split the batch."
        yield "Or shard the values above, use more devices, or raise memory_limit."
        return
    from shardplan.tune.variants import Variants  # it imports SciPy, which a search has loaded

    variants, kinds = Variants(program, solution.mesh.size, limit), memory_by_kind(solution)
    graph, tilings = solution.problem.graph, solution.decisions.tilings

    def size_of(inputs: list[int]) -> str:
        values = (graph.inputs[index].outs[0] for index in inputs)
        return format_bytes(sum(graph.tensors[v].packed_bytes(tilings[v]) for v in values))

    if not options.recompute and kinds.activations:
        yield "recompute=True would let the search save fewer activations."
    if options.microbatches is not None:
        yield "Without `microbatches`, the search would choose how to split the step."
    elif variants.batch() is None and (variants.has_backward_pass or variants.exported):
        yield f"The batch cannot be split. {variants.why_no_batch()}"
    if undonated := [index for index, _ in program.state if index not in program.donated]:
        yield f"Donating the state would free up to {size_of(undonated)}."
    if not program.compiler.has_host_memory:
        if options.offload:
            yield "Offload frees nothing on CPU devices, whose memory is the host's."
    elif not options.offload and variants.optimizer_state:
        movable = size_of([index for index, _ in variants.optimizer_state])
        yield f"offload=True could move {movable} of optimizer state to the host."
    elif not options.offload and kinds.activations:
        yield "offload=True could move the saved activations to the host."
    elif options.offload and (host := program.hardware.host_memory):
        yield f"Offload is held to the host's {format_bytes(host)} a device (Hardware.host_memory)."
    yield "Otherwise use more devices or a smaller batch, or raise memory_limit."
