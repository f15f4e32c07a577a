"""Nested containers of plain values and arrays as one .npz file, without pickle."""

import io
import json
from typing import Any

import numpy as np
import pandas as pd
import torch

_TREE_NAME = "tree"


def encode_state(state: dict[str, Any]) -> bytes:
    """The entry "tree" is JSON, in which an object with the key "$type" stands for an array or a table."""
    arrays: dict[str, Any] = {}

    def encode_value(value: object) -> object:
        match value:
            case np.generic():
                return value.item()
            case torch.Tensor():
                return {"$type": "tensor", "values": value.cpu().numpy()}
            case np.ndarray() if value.dtype.kind in "OT":
                return {"$type": "objects", "values": value.tolist()}
            case np.ndarray():
                arrays[name := str(len(arrays))] = value
                return {"$type": "array", "values": name}
            case pd.Series():
                return {"$type": "series", "values": [value.to_numpy(), value.index.to_numpy()]}
            case pd.DataFrame():
                return {"$type": "table", "values": {name: column.to_numpy() for name, column in value.items()}}
        raise TypeError(f"Cannot store a value of type {type(value).__name__}.")

    tree = np.frombuffer(json.dumps(state, default=encode_value).encode(), np.uint8)
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays, **{_TREE_NAME: tree})
    return file.getvalue()


def decode_state(data: bytes) -> dict[str, Any]:
    """The inverse of `encode_state`, except that tuples become lists."""
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        decoders: dict[str, Any] = {
            "tensor": torch.from_numpy,
            "objects": lambda values: np.array(values, object),
            "array": arrays.__getitem__,
            "series": lambda values: pd.Series(values[0], pd.Index(values[1], dtype=values[1].dtype)),
            "table": pd.DataFrame,
        }

        def decode_object(fields: dict[str, Any]) -> object:
            return decoders[fields["$type"]](fields["values"]) if "$type" in fields else fields

        return json.loads(arrays[_TREE_NAME].tobytes(), object_hook=decode_object)
