"""What part of each weight the processes of a mesh would hold, for estimates."""

from __future__ import annotations

from torch import nn

from powertrain.backends.mesh.pipeline.stage_assignment import assign_stages, holders_of
from powertrain.backends.mesh.tensor_parallel.plans import cut_dimensions, find_plan
from powertrain.compute.workload import Workload


def shares_on_mesh(work: Workload, axis: str, count: int) -> list[dict[nn.Parameter, float]]:
    """An entry for each kind of process, with all ``count`` of them along ``axis``: "tp" or "pp"."""
    if axis == "pp":
        holders = holders_of(work.module, assign_stages(work, count, None), count)
        used = {stage for stages in holders.values() for stage in stages}
        return [{weight: 1.0 for weight, stages in holders.items() if stage in stages} for stage in used]
    plan = find_plan(work.model, work.parallel_plan(), count)[0]
    cut = {weight for layer, style in plan.items() for weight in cut_dimensions(layer, style)}
    return [{weight: 1 / count if weight in cut else 1.0 for weight in work.module.parameters()}]
