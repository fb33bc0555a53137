"""A DSPy module that selects the demos of each call."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

from shotcaller.data.cells import format_value
from shotcaller.errors import ShotcallerError
from shotcaller.hashing import hash_values
from shotcaller.imports import require_module
from shotcaller.integrations.record_selector import RecordSelector

require_module("dspy", "dspy")
import dspy  # noqa: E402
from dspy.predict.parameter import Parameter  # noqa: E402
from dspy.predict.predict import serialize_object  # noqa: E402

MEDIA_MARKER = dspy.adapters.types.base_type.CUSTOM_TYPE_START_IDENTIFIER  # in a serialized image, audio or file
MEDIA_TYPES = (dspy.Image, dspy.Audio, dspy.File)
MEDIA_HASH_LENGTH = 12
MATCH_COLUMN = "_text_inputs"

type Record = dict[str, Any]


class FewShot(dspy.Module):
    """Calls `program`, a signature, a `dspy.Predict` or a `dspy.ChainOfThought`, with demos from `trainset`.

    `settings` are those of `Selector`. `input` defaults to the signature's inputs, and `output` to its last output.
    """

    def __init__(self, program: Any, trainset: Iterable[Any], **settings: Any) -> None:
        super().__init__()
        self.program = program if isinstance(program, dspy.Module) else dspy.Predict(program)
        if not isinstance(self.program, dspy.Predict | dspy.ChainOfThought):  # only these accept demos in a call
            raise ShotcallerError(
                f"`program` cannot be a {type(program).__name__}: wrap each predictor inside it in a FewShot."
            )
        records = [dict(example.items()) for example in trainset]
        self.trainset = _Trainset(self.program.predictors()[0].signature, records, settings)

    def forward(self, **inputs: Any) -> Any:
        """Call the program on `inputs` with their demos."""
        demos = self.demos(**inputs)
        return self.program(**({"demos": demos} | inputs))

    async def aforward(self, **inputs: Any) -> Any:
        """Call the program on `inputs` with their demos, without blocking the event loop."""
        demos = await asyncio.to_thread(self.demos, **inputs)
        return await self.program.acall(**({"demos": demos} | inputs))

    def demos(self, **inputs: Any) -> list[Any]:
        """Return the demos for `inputs`, in prompt order.

        DSPy moves demos that lack a field to the front, so the demos have only the fields that all of them share.
        """
        records = self.trainset.select_records(inputs)
        if not records:
            return []
        shared_keys = [key for key in records[0] if all(record.get(key) is not None for record in records)]
        return [dspy.Example({key: record[key] for key in shared_keys}) for record in records]


class _Trainset(Parameter):
    """The `records` from which the demos of `signature` are selected with `settings`.

    It is a parameter, so that DSPy saves and loads it with the state of any module that contains it.
    """

    def __init__(self, signature: Any, records: list[Record], settings: dict[str, Any]) -> None:
        self._defaults = {
            name: None if field.is_required() or field.default_factory else field.default
            for name, field in signature.input_fields.items()
        }
        self._media_fields = {
            name
            for name, field in signature.fields.items()
            if any(media_type.extract_custom_type_from_annotation(field.annotation) for media_type in MEDIA_TYPES)
        }
        columns = {"input": list(signature.input_fields), "output": list(signature.output_fields)[-1]}
        if self._media_fields and settings.keys().isdisjoint({"input", "task", "config"}):
            columns = {"task": columns | {"match": MATCH_COLUMN}}
        self.records = records
        self.record_selector = RecordSelector(map(self._convert_record, records), **(columns | settings))

    def select_records(self, inputs: Record) -> list[Record]:
        """Return the records that are the demos of `inputs`, in prompt order."""
        (indices,) = self.record_selector.select_indices([self._convert_record(inputs)])
        return [self.records[index] for index in indices]

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        """Return the records, serialized as `dspy.Predict` serializes its demos in either `json_mode`."""
        return {"records": serialize_object(self.records)}

    def load_state(self, state: dict[str, Any]) -> None:
        """Replace the records with those of `state`. They are encoded on the next call."""
        if state != self.dump_state():
            self.records = state["records"]
            self.record_selector = self.record_selector.with_records(list(map(self._convert_record, self.records)))

    def reset(self) -> None:
        """Keep the records when an optimizer resets what it has learned."""

    def _convert_record(self, record: Mapping[str, Any]) -> Record:
        """Return `record` with the defaults of the missing inputs, and a hash in place of each media value.

        The hash distinguishes two images that have the same question, so that they are not copies of each other.
        """
        converted = serialize_object(self._defaults | dict(record))
        text_inputs = []
        for name, value in converted.items():
            if value is None:
                converted[name] = "" if name in self._defaults else None
            elif name in self._media_fields or MEDIA_MARKER in str(value):
                converted[name] = f"<{hash_values(str(value))[:MEDIA_HASH_LENGTH]}>"
            elif name in self._defaults:
                text_inputs.append(format_value(value) or "")
        converted[MATCH_COLUMN] = "\n".join(text_inputs).strip() or "-"  # the column must not be blank
        return converted
