"""Nodes and edges: the builder, its checks, and the program that it compiles to."""
