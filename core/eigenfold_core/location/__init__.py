"""A folder or an object-store prefix, seen as named byte strings that appear whole or not at all."""

import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from eigenfold_core.errors import InputError
from eigenfold_core.location.base import Location
from eigenfold_core.location.bucket import Bucket
from eigenfold_core.location.folder import Folder

__all__ = ["Bucket", "Folder", "Location", "PathLike", "locate"]

PathLike = str | os.PathLike[str]


def locate(where: PathLike | Location) -> Location:
    """The location that a path or URL names."""
    if isinstance(where, Location):
        return where
    text = os.fspath(where)
    if "://" not in text:
        return Folder(Path(text).expanduser().absolute())
    url = urlsplit(text)
    if url.scheme == "file":
        if url.netloc not in ("", "localhost") or not url.path:
            raise InputError("a file URL needs three slashes, as in file:///data/store; or pass a plain path")
        return Folder(Path(url2pathname(url.path)))
    if url.password or "?" in text:  # the URL is stored in manifests and printed in logs
        raise InputError("a URL must not hold credentials or a query; set them in the environment")
    if "#" in text:  # all keys would be cut off there, and so share one prefix
        raise InputError("a URL must not hold a #; choose a name without one")
    return Bucket(text.rstrip("/"))
