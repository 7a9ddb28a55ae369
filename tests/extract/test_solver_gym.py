"""`solve_json` on extraction-gym's e-graphs and on malformed ones."""

import graphlib
import gzip
import json
from pathlib import Path

import pytest

from eggfuse.extract.solver.gym import solve_json
from eggfuse.runtime.errors import Error

GYM = Path(__file__).resolve().parents[3] / "shared" / "extraction"
BEST = {
    "diospyros_vector_2d_conv_2x2_2x2": 13.51,
    "diospyros_vector_mac": 2.312,
    "rover_box_filter_3iteration": 1701,
    "rover_box_filter_5iteration": 1819,
    "rover_fir_8_tap_5iteration": 5936,
    "tensat_bert": 0.824704,
    "tensat_bert_acyclic": 0.827,
    "tensat_resnet50": 4.396867,
    "tensat_resnet50_acyclic": 4.415993,
    "tensat_vgg": 4.850757,
    "tensat_vgg_acyclic": 4.866775,
}


def checked_cost(graph, choice):
    """The cost of a choice, checked without the solver's own code."""
    nodes = graph["nodes"]
    assert all(nodes[name]["eclass"] == eclass for eclass, name in choice.items())
    reads = {
        eclass: {nodes[child]["eclass"] for child in nodes[name]["children"]}
        for eclass, name in choice.items()
    }
    graphlib.TopologicalSorter(reads).prepare()
    assert set(choice) == set(graph["root_eclasses"]).union(*reads.values())
    return sum(nodes[name]["cost"] for name in choice.values())


@pytest.mark.parametrize("name", BEST)
def test_matches_the_best_known_cost(name):
    path = GYM / f"{name}.json.gz"
    if not path.exists():
        pytest.skip(f"extraction-gym's {path.name} is not in ../shared/extraction")
    graph = json.loads(gzip.decompress(path.read_bytes()))
    # The known costs are rounded to six places.
    assert checked_cost(graph, solve_json(graph)) <= BEST[name] + 5e-7


def one_node(roots=("c",), **fields):
    node = {"op": "x", "eclass": "c", "cost": 1, "children": []} | fields
    return {"nodes": {"n": node}, "root_eclasses": list(roots)}


def test_answers_in_the_file_s_own_names():
    assert solve_json(one_node()) == {"c": "n"}
    assert solve_json(one_node(roots=[])) == {}


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("graph.json", "must be a JSON object, not str"),
        ({"nodes": {}}, "has no 'root_eclasses'"),
        ({"nodes": [], "root_eclasses": []}, "needs an object as 'nodes'"),
        ({"nodes": {"n": {}}, "root_eclasses": []}, "Node 'n' has no 'eclass'"),
        (one_node(cost="1"), "Node 'n' needs a number as 'cost'"),
        (one_node(cost=-1), "Node 'n' costs -1"),
        (one_node(cost=float("nan")), "Node 'n' costs nan"),
        (one_node(children=["m"]), "reads 'm', which is not the id of any node"),
        (one_node(children=[["n"]]), "not the id of any node"),
        (one_node(roots=["d"]), "names 'd', which is not the id of any class"),
        (one_node(children=["n"]), "Root class 'c' cannot be made"),
    ],
)
def test_malformed_graphs(graph, message):
    with pytest.raises(Error, match=message):
        solve_json(graph)
