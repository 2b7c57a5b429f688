"""Kernels with a loop inside: which loops become one, and their source."""
