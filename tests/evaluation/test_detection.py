from fed_app.evaluation.detection import (
    compute_max_client_false_positive_rate,
    compute_round_metrics,
    compute_run_metrics,
)


def build_round_row(number, attackers, honest):
    """Return a round's metrics. In `attackers` and `honest`, `x` marks an excluded client."""
    clients = [
        {"role": role, "excluded": mark == "x", "declared": "standard"}
        for role, marks in (("attacker", attackers), ("honest", honest))
        for mark in marks
    ]
    return {"round": number, **compute_round_metrics(clients)}


def test_round_metrics_count_true_and_false_positives():
    row = build_round_row(1, "xxx.", "x....")
    assert (row["true_positives"], row["attackers"], row["recall"]) == (3, 4, 0.75)
    assert (row["false_positives"], row["honest"]) == (1, 5)


def test_earliest_detection_is_first_round_with_full_recall():
    rounds = [("", "......"), ("x.", "x..."), ("xx", "xx.."), ("..", "...."), ("xx", "....")]
    run = compute_run_metrics(
        [build_round_row(number, *marks) for number, marks in enumerate(rounds, 1)]
    )
    assert (run["earliest_detection"], run["false_positives_at_detection"]) == (3, 2)
    assert (run["overall_recall"], run["honest_excluded"]) == (5 / 8, 3 / 22)


def test_run_metrics_are_none_without_attackers():
    run = compute_run_metrics([build_round_row(1, "", "x...")])
    assert (run["earliest_detection"], run["overall_recall"]) == (None, None)
    assert run["honest_excluded"] == 0.25


def test_right_selections_count_losses_that_match_role():
    choices = [("attacked", "mart"), ("attacked", "standard"), ("honest", "trades")]
    choices += [("honest", "standard"), ("attacker", "trades")]
    row = compute_round_metrics(
        [{"role": r, "declared": loss, "excluded": False} for r, loss in choices]
    )
    assert (row["right_selections"], row["false_alarms"]) == (2, 1)


def test_round_metrics_ignore_former_attackers():
    verdicts = [("former-attacker", True), ("former-attacker", False), ("honest", False)]
    row = compute_round_metrics(
        [{"role": role, "declared": "mart", "excluded": excluded} for role, excluded in verdicts]
    )
    assert (row["attackers"], row["recall"]) == (0, None)
    assert (row["honest"], row["false_positives"], row["false_alarms"]) == (1, 0, 1)


def test_max_client_false_positive_rate_divides_by_own_honest_rounds():
    verdicts = [("0", "honest", index < 3) for index in range(10)]
    verdicts += [("1", "attacked", True), ("1", "attacked", False)]
    verdicts += [("2", "honest", False), ("2", "attacker", True), ("2", "former-attacker", True)]
    assert compute_max_client_false_positive_rate(verdicts) == 0.5
    assert compute_max_client_false_positive_rate([("0", "", True)]) is None
