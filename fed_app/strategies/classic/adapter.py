"""Converts between the types of Flower's classic API and `fed_app.strategies`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from logging import WARNING

import numpy as np
from flwr.common import EvaluateRes, FitRes, Parameters, Scalar, log
from flwr.server.client_proxy import ClientProxy

from ..arrays import Array
from ..replies import wire
from ..replies.counts import bound_counts, is_count
from ..replies.metrics import harmonize_metrics
from ..replies.validation import Reply, get_natural_sort_key
from ..verdict import Verdict, format_reasons

type Metrics = dict[str, Scalar]
type FitResults = list[tuple[ClientProxy, FitRes]]
type FitFailures = list[tuple[ClientProxy, FitRes] | BaseException]
type EvaluateResults = list[tuple[ClientProxy, EvaluateRes]]
type EvaluateFailures = list[tuple[ClientProxy, EvaluateRes] | BaseException]


def to_arrays(parameters: Parameters) -> list[Array]:
    """Return read-only views of the global model's arrays."""
    try:
        return [wire.decode_array(tensor) for tensor in parameters.tensors]
    except wire.MalformedError:
        raise ValueError("the global model's parameters are not NumPy arrays") from None


def to_parameters(model: Iterable[Array]) -> Parameters:
    """Serialize the arrays of `model`."""
    return Parameters([wire.encode_array(array) for array in model], "numpy.ndarray")


def to_replies(results: FitResults, error_message: str = "") -> list[Reply]:
    """Convert `results` to the input of `ReplyValidator`."""
    return [
        Reply(
            str(proxy.cid),
            fit.parameters.tensors,
            fit.num_examples,
            fit.metrics,
            error_message,
            is_error_structural=False,
        )
        for proxy, fit in results
    ]


def get_recipient(instruction: tuple[ClientProxy, object]) -> str:
    """Return the id of the client to which `instruction` is addressed."""
    return instruction[0].cid


def to_fit_result(
    model: Iterable[Array], metrics: Metrics, verdict: Verdict
) -> tuple[Parameters, Metrics]:
    """Build the return value of `aggregate_fit`."""
    excluded_ids, reasons = ",".join(verdict.excluded), format_reasons(verdict.exclusions)
    if verdict.mode == "monitor":
        metrics = {**metrics, "would_exclude": ",".join(verdict.would_exclude)}
    return to_parameters(model), {**metrics, "excluded": excluded_ids, "exclusion_reasons": reasons}


def filter_valid_evaluations(
    results: EvaluateResults, max_examples: float | None
) -> EvaluateResults:
    """Return the `results` with a finite loss and a positive `num_examples`.

    The results are sorted by client id, and `num_examples` is capped by `bound_counts`.
    """
    valid = []
    for proxy, result in sorted(results, key=lambda pair: get_natural_sort_key(str(pair[0].cid))):
        if is_count(result.num_examples) and math.isfinite(result.loss):
            valid.append((proxy, result))
        else:
            log(WARNING, "Ignored client %s's evaluation: invalid loss or count", proxy.cid)
    claims = np.array([result.num_examples for _, result in valid], dtype=float)
    return [
        (proxy, replace(result, num_examples=math.ceil(count)))
        for (proxy, result), count in zip(valid, bound_counts(claims, max_examples), strict=True)
    ]


def aggregate_with_metric_fallback[Result: (FitRes, EvaluateRes), Outcome](
    aggregate: Callable[[list[tuple[ClientProxy, Result]]], Outcome],
    results: list[tuple[ClientProxy, Result]],
) -> Outcome:
    """Call `aggregate`. If it raises on inconsistent metrics, retry with imputed metrics.

    The classic API allows different keys per client, so the first call gets `results` unchanged.
    """
    try:
        return aggregate(list(results))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        reports = [result.metrics for _, result in results]
        harmonized = harmonize_metrics(reports)
        if harmonized == reports:
            raise
        log(WARNING, "Aggregating metrics raised %r, so inconsistent values were imputed", error)
    pairs = zip(results, harmonized, strict=True)
    return aggregate(
        [(proxy, replace(result, metrics=metrics)) for (proxy, result), metrics in pairs]
    )
