"""From files to batches of graphs."""

from mlip_muon.data.config import ReadConfig
from mlip_muon.data.dataset import Dataset
from mlip_muon.data.graph import Graph, Labels
from mlip_muon.data.neighbours import make_graph
from mlip_muon.data.statistics import statistics

__all__ = ["Dataset", "Graph", "Labels", "ReadConfig", "make_graph", "statistics"]
