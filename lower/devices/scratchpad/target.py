"""A Target made from the description of a cluster."""

from eggfuse.egraph.graph import Graph
from eggfuse.extract.plan import Plan
from eggfuse.lower.devices.scratchpad.backend import ClusterBackend
from eggfuse.lower.devices.scratchpad.cluster import WORD
from eggfuse.lower.devices.scratchpad.hosted import HostedCluster
from eggfuse.lower.native import setting_for
from eggfuse.lower.target import Backend, Target
from eggfuse.lower.usage import Resources, Usage
from eggfuse.rules.streaming import stream_stages


class ClusterTarget(HostedCluster, Target):
    rules = (stream_stages,)
    wants_fixed_sizes = True

    def backend(self, graph: Graph, threads: int) -> Backend:
        return ClusterBackend(self, setting_for(graph, self._machine, threads))

    def forecast(self, plan: Plan, backend: Backend) -> Usage:
        assert isinstance(backend, ClusterBackend)
        return backend.forecast(plan)

    def resources(self) -> Resources:
        cluster = self.cluster
        memory = (
            cluster.cores * (cluster.scalar_bytes + cluster.vector_bytes) + cluster.shared_bytes
        )
        return Resources(((WORD, self.peak),), memory, round(cluster.main_port.bytes_a_cycle))
