"""Offers, partitioning and the pipeline from a graph to a program."""
