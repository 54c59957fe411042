"""The class that users build on: a graph, with ready agents made from its public blocks."""

from perdure_strategies.graph import D, Graph, S


class Strategy(Graph[S, D]):
    """An agent's strategy: nodes and edges over a state of type S, with dependencies of type D."""
