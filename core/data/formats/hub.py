"""Data sets on the Hugging Face hub: hf://datasets/OWNER/NAME, followed by a file's path or by ?config=...&split=..."""

import re
from typing import Any
from urllib.parse import parse_qsl, unquote

from shotcaller.errors import ShotcallerError, summarize_error, validate_names
from shotcaller.imports import require_module

SCHEME = "hf://"
ADDRESS = re.compile(
    r"hf://(?:datasets/)?(?P<repository>[^/?@]+/[^/?@]+)"
    r"(?:@(?P<revision>[^/?]+))?"
    r"(?:/(?P<file_path>[^?]+)|/?(?:\?(?P<query>.*))?)"
)


def fetch_dataset(address: str, default_split: str) -> Any:
    """Download `address`, and return the local path of the file that it names, or else a `datasets.Dataset`.

    `default_split` applies if `address` names neither a file nor a split.
    """
    match = ADDRESS.fullmatch(address)
    if not match:
        raise ShotcallerError(f"{address} is not like hf://datasets/OWNER/NAME?split=train or .../NAME/train.csv.")
    revision = unquote(match["revision"]) if match["revision"] else None
    options = dict(parse_qsl(match["query"] or "", keep_blank_values=True))
    validate_names(options, ("config", "split"), f"{address} has the unknown option")
    if not match["file_path"]:
        require_module("datasets", "datasets")
    try:
        if match["file_path"]:
            from huggingface_hub import hf_hub_download

            return hf_hub_download(match["repository"], match["file_path"], repo_type="dataset", revision=revision)
        from datasets import load_dataset

        split = options.get("split") or default_split
        return load_dataset(match["repository"], options.get("config"), split=split, revision=revision)
    except Exception as error:  # the errors of the two libraries and their HTTP client share no base class
        raise ShotcallerError(f"{address} cannot be fetched: {summarize_error(error)}.") from None
