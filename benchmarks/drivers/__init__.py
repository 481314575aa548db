"""Measures the gradient and the search against doing the same jobs with no shortcuts."""
