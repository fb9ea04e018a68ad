"""Says where a graph break is why attention was left."""

import dataclasses
from collections.abc import Sequence

from torch.fx import GraphModule

from attnfuse_inductor.calls import shape_of
from attnfuse_inductor.search import Softmax
from attnfuse_inductor.sites import RETURNED, Site, source_of
from attnfuse_inductor.torch_private import break_that_ends


def with_graph_breaks(
    sites: Sequence[Site], module: GraphModule, earlier: Sequence[str]
) -> list[Site]:
    """A rewritten graph's sites, and those that a break cuts in two.

    `earlier` describes the breaks so far. One in a caller makes Dynamo compile each function that
    it calls alone, so even results that the caller drops are then outputs.
    """
    own = break_that_ends(module)
    if (cause := own or next(iter(earlier), None)) is None:
        return list(sites)
    found = [
        dataclasses.replace(site, reason=f"{site.reason} from a graph that is cut short by {cause}")
        if site.reason is not None and site.reason.startswith(RETURNED)
        else site
        for site in sites
    ]
    for softmax in filter(None, map(Softmax.at, module.graph.nodes)):
        node = softmax.nodes[-1]
        has_scores, has_values = softmax.paths_from_products(), softmax.paths_to_products()
        if len(shape_of(node)) < 3 or (has_scores and has_values):
            continue
        is_cut_below = own is not None and softmax.reaches_output()
        if (has_scores or softmax.starts_at_input()) and (has_values or is_cut_below):
            split = earlier[-1] if has_values and earlier else cause
            found.append(Site(source_of(node), reason=f"its products are parted by {split}"))
    return found
