"""Errors, files, collectives and tensor kernels that know nothing about labels."""
