"""The Lightning callback and its parts; the only package that imports Lightning."""
