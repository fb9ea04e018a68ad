import torch
import transformers
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnfuse_hf.torch_private import implementation_of, set_implementation
from attnfuse_ops.masks.torch_private import size_from_data


@torch.library.custom_op("attnfuse_test::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@positives.register_fake
def _(x):
    return x.new_empty(size_from_data(least=2))


def test_a_size_that_depends_on_data_breaks_no_graph():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: positives(x - 1) * 2, backend=backend)
    assert compiled(torch.tensor([2, 0, 3, 0])).tolist() == [2, 4]
    assert compiled(torch.tensor([2, 4, 3, 0])).tolist() == [2, 6, 4]
    (graph,) = graphs
    (result,) = graph.graph.output_node().all_input_nodes
    size = result.meta["example_value"].shape[0]
    assert statically_known_true(size >= 2) and not statically_known_true(size >= 3)


def test_the_implementation_of_a_configuration():
    assert implementation_of(transformers.PreTrainedConfig(attn_implementation="x")) == "x"
    assert implementation_of(transformers.PreTrainedConfig()) is None


def test_setting_an_implementation_leaves_the_parts_alone():
    set_implementation(config := transformers.CLIPConfig(attn_implementation="x"), "y")
    assert (implementation_of(config), implementation_of(config.text_config)) == ("y", "x")
