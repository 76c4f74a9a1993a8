"""Converts between the types of Flower's Message API and `fed_app.strategies`."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from logging import WARNING
from statistics import mode

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.common.constant import SType

from ..arrays import Array
from ..layout import Layout
from ..replies import wire
from ..replies.counts import bound_counts, is_count
from ..replies.metrics import harmonize_metrics
from ..replies.validation import Reply
from ..verdict import Verdict
from .auxiliary import AuxiliaryRecords


def get_records[Record: (ArrayRecord, ConfigRecord, MetricRecord)](
    content: RecordDict, kind: type[Record]
) -> dict[str, Record]:
    """Return the records of type `kind`. Unlike `content.array_records`, this skips validation."""
    return {key: record for key, record in content.items() if isinstance(record, kind)}


def get_recipient(message: Message) -> int:
    """Return the id of the node to which `message` is addressed."""
    return message.metadata.dst_node_id


def partition_by_error(messages: Iterable[Message]) -> tuple[list[Message], list[Message]]:
    """Return the messages with content, sorted by node id, and the messages with an error."""
    ordered = sorted(messages, key=lambda message: message.metadata.src_node_id)
    failed = [message for message in ordered if message.has_error()]
    return [message for message in ordered if not message.has_error()], failed


def to_arrays(record: ArrayRecord) -> list[Array]:
    """Return read-only views of the global model's arrays."""
    try:
        return [wire.decode_array(array.data) for array in record.values()]
    except wire.MalformedError:
        raise ValueError("the global model's arrays are not NumPy arrays") from None


def find_model_key(content: RecordDict, names: Sequence[str], arrayrecord_key: str) -> str | None:
    """Return the key of the model's ArrayRecord in `content`, or None if missing or ambiguous."""
    records = get_records(content, ArrayRecord)
    if arrayrecord_key in records:
        return arrayrecord_key
    keys = list(records)
    if len(keys) > 1:
        keys = [key for key in keys if not set(records[key]).isdisjoint(names)]
    return keys[0] if len(keys) == 1 else None


def to_replies(
    messages: Sequence[Message],
    names: Sequence[str],
    *,
    weighted_by_key: str,
    arrayrecord_key: str,
    auxiliary: AuxiliaryRecords,
    sampled_count: int,
) -> list[Reply]:
    """Convert `messages` to the input of `ReplyValidator`, in the same order."""
    replies, auxiliary_records = [], []
    for message in messages:
        client, content = str(message.metadata.src_node_id), message.content
        records = get_records(content, ArrayRecord)
        model_key = find_model_key(content, names, arrayrecord_key)
        if model_key is None:
            error_message = (
                f"expected one ArrayRecord with the model, under the key {arrayrecord_key!r}"
            )
            replies.append(Reply(client, [], 0, error_message=error_message))
        else:
            replies.append(_to_reply(client, records.pop(model_key), content, weighted_by_key))
        auxiliary_records.append(records)
    auxiliary.infer_schema(auxiliary_records, max(sampled_count, len(messages)))
    for index, (reply, records) in enumerate(zip(replies, auxiliary_records, strict=True)):
        if error_message := reply.error_message or auxiliary.find_schema_error(records):
            replies[index] = replace(reply, error_message=error_message)
        elif auxiliary.has_invalid_values(records):
            error_message = "an additional ArrayRecord holds NaN, infinity or too large a norm"
            replies[index] = replace(reply, error_message=error_message, is_error_structural=False)
    return replies


def _to_reply(client: str, record: ArrayRecord, content: RecordDict, weighted_by_key: str) -> Reply:
    if len(get_records(content, MetricRecord)) != 1:
        return Reply(client, [], 0, error_message="expected exactly one MetricRecord")
    metrics = dict(_get_metrics(content).items())
    if weighted_by_key not in metrics:
        return Reply(client, [], 0, error_message=f"MetricRecord lacks {weighted_by_key}")
    tensors = [array.data for array in record.values()]
    return Reply(client, tensors, metrics[weighted_by_key], metrics, names=list(record))


def to_record(layout: Layout, tensors: Iterable[tuple[int, bytes]]) -> ArrayRecord:
    """Build an ArrayRecord from (index, serialized array) `tensors`, keyed by `layout.names`."""
    record = {}
    for index, data in tensors:
        reference = layout.arrays[index]
        dtype = reference.dtype if reference.dtype.kind == "f" else wire.decode_array(data).dtype
        record[layout.names[index]] = FlowerArray(str(dtype), reference.shape, SType.NUMPY, data)
    return ArrayRecord(record)


def encode_model(layout: Layout, arrays: Mapping[int, Array]) -> ArrayRecord:
    """Serialize `arrays`, keyed by model index, as the ArrayRecord for `aggregate_train`."""
    return to_record(layout, ((index, wire.encode_array(array)) for index, array in arrays.items()))


def replace_models(
    contents: Sequence[RecordDict],
    models: Sequence[ArrayRecord],
    names: Sequence[str],
    arrayrecord_key: str,
) -> list[dict[str, ArrayRecord]]:
    """Return each reply's ArrayRecords, with the model replaced by its entry in `models`.

    All replies store the model under the most frequent model key.
    """
    keys = [find_model_key(content, names, arrayrecord_key) for content in contents]
    common_key = mode(keys) or arrayrecord_key
    replaced = []
    for content, key, model in zip(contents, keys, models, strict=True):
        others = {
            k: r for k, r in get_records(content, ArrayRecord).items() if k not in (key, common_key)
        }
        replaced.append({common_key: model, **others})
    return replaced


def add_exclusion_metrics(metrics: MetricRecord | None, verdict: Verdict) -> MetricRecord:
    """Return `metrics` plus node id lists under `excluded` and each `excluded: <reason>`.

    The reason is part of the key because MetricRecord values cannot be strings.
    """
    reasons = {f"excluded: {reason}": nodes for reason, nodes in verdict.exclusions.items()}
    lists = {"excluded": verdict.excluded, **reasons}
    if verdict.mode == "monitor":
        lists["would_exclude"] = verdict.would_exclude
    ids = {key: [int(node) for node in nodes] for key, nodes in lists.items()}
    return MetricRecord({**(metrics or {}), **ids})


def harmonize_messages(
    messages: Sequence[Message],
    counts: Sequence[float],
    weighted_by_key: str,
    arrays: Sequence[Mapping[str, ArrayRecord]] | None = None,
) -> list[Message]:
    """Return copies of `messages` with identical keys, which Flower's strategies require.

    Each copy contains its entry of `counts` and, unless `arrays` is None, its entry of `arrays`.
    """
    if not messages:
        return []
    contents = [message.content for message in messages]
    metrics_key = mode(next(iter(get_records(content, MetricRecord))) for content in contents)
    reports = harmonize_metrics([_get_metrics(content) for content in contents])
    copies = [copy(message) for message in messages]
    for i, message in enumerate(copies):
        count = int(counts[i]) if counts[i] == int(counts[i]) else float(counts[i])
        content = RecordDict({**get_records(contents[i], ConfigRecord)})
        content[metrics_key] = MetricRecord({**reports[i], weighted_by_key: count})
        for key, record in arrays[i].items() if arrays else ():
            content[f"{key}-arrays" if key == metrics_key else key] = record
        message.content = content
    return copies


def filter_valid_evaluations(
    messages: Iterable[Message], weighted_by_key: str, max_examples: float | None
) -> list[Message]:
    """Return the valid evaluation replies with capped example counts, then the error replies."""
    successful, failed = partition_by_error(messages)
    valid = []
    for message in successful:
        content = message.content
        if len(content.metric_records) == 1 and is_count(
            _get_metrics(content).get(weighted_by_key)
        ):
            valid.append(message)
        else:
            node = message.metadata.src_node_id
            log(WARNING, "Ignored node %s's evaluation: invalid %s", node, weighted_by_key)
    claims = np.array([_get_metrics(message.content)[weighted_by_key] for message in valid], float)
    return (
        harmonize_messages(valid, bound_counts(claims, max_examples).tolist(), weighted_by_key)
        + failed
    )


def _get_metrics(content: RecordDict) -> Mapping[str, object]:
    return next(iter(get_records(content, MetricRecord).values()))
