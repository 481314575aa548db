"""Finds and finishes the best small model within a pretrained one."""
