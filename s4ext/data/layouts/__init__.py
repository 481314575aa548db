"""Readers of the ways in which labelled images are stored. Each gives the shards of each split."""
