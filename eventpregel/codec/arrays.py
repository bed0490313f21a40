"""Tags for numpy's arrays and scalars. numpy is imported only to read one."""

from typing import Any

from eventpregel.codec.basics import from_base64, to_base64
from eventpregel.codec.decoder import Decoder
from eventpregel.codec.encoder import Encoder
from eventpregel.codec.faults import Misfit, Refusal, expect
from eventpregel.core.values.trees import TAG, Tree


def is_numpy(cls: type) -> bool:
    """Whether this is `ndarray` or one of numpy's own scalar types."""
    if cls.__module__ != "numpy":
        return False
    import numpy

    return cls is numpy.ndarray or (issubclass(cls, numpy.generic) and cls is not numpy.record)


def write(encoder: Encoder, value: Any, depth: int) -> Tree:
    import numpy

    array = numpy.asarray(value)
    description = _describe(array.dtype)
    scalar = array is not value
    if description is None or (scalar and isinstance(value, str | bytes) and array[()] != value):
        raise Refusal(value, f"its dtype, {array.dtype}, is not plain bytes. Write value.tolist().")
    encoder.charge(array.nbytes * 4 // 3)
    return {
        TAG: "numpy",
        "v": to_base64(array.tobytes()),
        "dtype": encoder.encode(description, depth),
        "shape": None if scalar else list(array.shape),
    }


def _describe(dtype: Any) -> Any:
    """Something storable from which exactly this dtype can be made again, or None."""
    from numpy.lib.format import descr_to_dtype

    if dtype.hasobject or dtype.metadata or not dtype.itemsize:
        return None
    try:
        # `long` and `long long` can share a `str`, and then only `char` tells them apart.
        for description in (dtype.descr if dtype.names else dtype.str, dtype.char):
            again = descr_to_dtype(description)
            if again == dtype and again.type is dtype.type:
                return description
    except (TypeError, ValueError):
        pass
    return None


def read(decoder: Decoder, tree: Tree) -> Any:
    try:
        import numpy
        from numpy.lib.format import descr_to_dtype
    except ImportError:
        raise Misfit("numpy is not installed. Install it.") from None
    # Unlike the ndarray constructor, frombuffer refuses to take bytes for object pointers.
    flat = numpy.frombuffer(from_base64(tree["v"]), descr_to_dtype(decoder.decode(tree["dtype"])))
    if tree["shape"] is None:
        return flat.reshape(()).copy()[()]
    return flat.reshape(expect(list, tree["shape"])).copy()
