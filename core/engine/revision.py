"""Resolves a model name to one version of its files, so that every worker loads the same model."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from shotcaller.engine.fingerprints import fingerprint_directory
from shotcaller.errors import ShotcallerError, format_option, summarize_error
from shotcaller.imports import pause_garbage_collection

ENCODER_ORGANIZATION = "sentence-transformers"


class ModelRevision(NamedTuple):
    """One version of the model `name`.

    `revision` is the Hub commit, or None for a local directory. `fingerprint` changes whenever the files do.
    """

    name: str
    revision: str | None
    fingerprint: str


def resolve_revision(name: str) -> ModelRevision:
    """Return the current version of `name`, which is a local directory or a Hub id."""
    directory = Path(os.path.expanduser(name))
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path and not directory.is_dir():
        raise ShotcallerError(f"The model directory {name} does not exist: check the path.")
    try:
        if directory.is_dir():
            return ModelRevision(str(directory.resolve()), None, fingerprint_directory(directory))
        commit = _fetch_hub_commit(name)
    except (OSError, ValueError) as error:
        raise build_load_error(name, error) from None
    return ModelRevision(name, commit, commit)


def resolve_encoder_revision(name: str) -> ModelRevision:
    """Return the current version of the encoder `name`. As in sentence-transformers, a Hub id may omit its owner."""
    if "/" in name or name.startswith((".", "~")) or Path(name).is_dir():
        return resolve_revision(name)
    with pause_garbage_collection():
        from sentence_transformers.util.misc import ORIGINAL_TRANSFORMER_MODELS

    return resolve_revision(name if name.lower() in ORIGINAL_TRANSFORMER_MODELS else f"{ENCODER_ORGANIZATION}/{name}")


def load_sentence_transformer(model: ModelRevision, device: str, *, trust_remote_code: bool) -> Any:
    """Load `model` onto `device` in float32. It may run its own code only if `trust_remote_code` is true."""
    with pause_garbage_collection():
        import transformers
        from sentence_transformers import SentenceTransformer

    transformers.logging.disable_progress_bar()
    try:
        return SentenceTransformer(
            model.name,
            device=device,
            revision=model.revision,
            trust_remote_code=trust_remote_code,
            model_kwargs={"use_kernels": False},
        ).float()
    except Exception as error:  # safetensors and tokenizers raise the base Exception.
        raise build_load_error(model.name, error) from None


def build_load_error(name: str, error: BaseException) -> ShotcallerError:
    """Convert `error`, raised while loading the model `name`, to an error that says how to correct it."""
    if hub_problem := _describe_hub_error(error):
        return ShotcallerError(f"The model {name} {hub_problem}.")
    if "trust_remote_code" in str(error):
        option = format_option("trust_remote_code", True)
        return ShotcallerError(f"The model {name} needs to run its own code: review that code, then add {option}.")
    reason = _get_first_clause(error)
    return ShotcallerError(
        f"The model {name} cannot be loaded ({reason}): name one that transformers saved, with all its files."
    )


def _describe_hub_error(error: BaseException) -> str | None:
    from huggingface_hub import errors as hub_errors

    sign_in = "run `hf auth login` or set HF_TOKEN"
    # Subclasses come before their base classes.
    descriptions: dict[type[BaseException], str] = {
        hub_errors.GatedRepoError: f"is gated: accept its terms on its hub page, then {sign_in}",
        hub_errors.RepositoryNotFoundError: f"is not on the hub, or is private: check its name, or {sign_in}",
        hub_errors.HFValidationError: "is neither a directory nor a hub id like OWNER/NAME: check its name",
        hub_errors.HfHubHTTPError: (
            "cannot be downloaded from the hub ({reason}): check its name and your HF_TOKEN, or try again later"
        ),
        hub_errors.LocalEntryNotFoundError: (
            "is not in the cache, and the hub cannot be reached: go online, or name a directory"
        ),
    }
    # transformers wraps the Hub's errors, so the whole chain of causes is searched.
    causes = _list_causes(error)
    for error_type, description in descriptions.items():
        for cause in causes:
            if isinstance(cause, error_type):
                return description.format(reason=_get_first_clause(cause))
    return None


def _list_causes(error: BaseException) -> list[BaseException]:
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__
    return causes


def _get_first_clause(error: BaseException) -> str:
    return re.split(r"\. |: None", summarize_error(error))[0]


def _fetch_hub_commit(name: str) -> str:
    with pause_garbage_collection():
        from transformers.utils import cached_file

    # The Hub's cache names each snapshot directory after its commit.
    return Path(cached_file(name, "config.json")).parent.name
