"""The math: tensors in, tensors out. No files, ranks or pandas."""
